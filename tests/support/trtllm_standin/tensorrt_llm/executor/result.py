"""The streamed result: one object, which changes only when it is iterated."""

import asyncio
import threading
from collections import deque
from dataclasses import field

from .._standin.profile import OLD, with_fields


@with_fields("logprob")
class Logprob:
    pass


@with_fields("index")
class CompletionOutput:
    _marks: tuple = field(default=(0, 0, 0), init=False)  # the lengths before the latest response

    length = property(lambda self: len(self.token_ids))
    token_ids_diff = property(lambda self: self.token_ids[self._marks[0] :])
    logprobs_diff = property(lambda self: self.logprobs[self._marks[1] :])
    text_diff = property(lambda self: self.text[self._marks[2] :])
    if not OLD:
        routed_experts = None


class RequestOutput:
    def __init__(self):
        raise RuntimeError("RequestOutput is made by LLM.generate_async")

    @classmethod
    def _create(cls, worker, request_id, prompt, prompt_token_ids, params):
        self = cls.__new__(cls)
        self.request_id, self.prompt, self.prompt_token_ids = request_id, prompt, prompt_token_ids
        self.sampling_params = params
        self.outputs = [CompletionOutput(index) for index in range(params.n)]
        self.finished, self.cached_tokens, self.decoding_iter, self.metrics_dict = False, 0, 0, {}
        self.context_logits = self.disaggregated_params = self.avg_decoded_tokens_per_iter = None
        setattr(self, "mm_embedding_handle" if OLD else "error", None)
        self._worker, self._aborted, self._unfinished = worker, False, params.n
        self._backlog = deque()  # without a bound, like the real one
        self._waiter = None
        self._arrived = threading.Event()
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None
        return self

    def abort(self):
        self._aborted = True
        self._worker.abort(self)

    def aborted(self):
        return self._aborted

    def _wake(self):
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _apply(self, response):
        if isinstance(response, Exception):
            if not OLD:
                self.finished, self.error = True, str(response)
            raise response
        assert not response.spoiled, "the numbers of log-probabilities and of tokens differ"
        params, output = self.sampling_params, self.outputs[response.index]
        output._marks = (len(output.token_ids), len(output.logprobs), len(output.text))
        output.token_ids += response.tokens
        output.logprobs += response.logprobs
        if response.prompt_logprobs:
            output.prompt_logprobs = response.prompt_logprobs
        self.cached_tokens = response.cached_tokens
        self.decoding_iter += 1
        if response.finish:
            self._unfinished -= 1
            self.finished = not self._unfinished
            if self.finished or not OLD:
                output.finish_reason, output.stop_reason = response.finish, response.stop_reason
            if response.stop_reason is not None and not params.include_stop_str_in_output:
                output.token_ids.pop()
                if output.logprobs and not OLD:
                    output.logprobs.pop()
        if params.detokenize:
            output.text = self._worker.model.tokenizer.decode(output.token_ids, skip_special_tokens=True)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        assert self._loop is not None, "No event loop was running at submission."
        while not self._backlog:
            self._waiter = self._loop.create_future()
            await self._waiter
        self._apply(self._backlog.popleft())
        return self

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def __await__(self):
        return self.aresult().__await__()

    def __iter__(self):
        return self

    def __next__(self, timeout=None):
        if self.finished:
            raise StopIteration
        while not self._backlog:
            # The worker signals only a result that has no loop.
            if not self._arrived.wait(timeout if self._loop is None else 0.001) and self._loop is None:
                raise TimeoutError
            self._arrived.clear()
        self._apply(self._backlog.popleft())
        return self

    def result(self, timeout=None):
        while not self.finished:
            self.__next__(timeout)
        return self
