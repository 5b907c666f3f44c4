"""The embedded engine as the event loop sees it: streams on one side, a thread that steps on the other."""

from __future__ import annotations

import asyncio
import gc
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from engine.errors import EngineError, EngineUnavailable, RequestRejected
from engine.local.memory import return_freed_memory
from engine.local.sequence import Sequence
from engine.local.worker import Outcome, Worker
from engine.protocol import Constraint, Description, Report, Request
from engine.stream import Stream

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from engine.constraints.guide import Guide, Guides

log = logging.getLogger(__name__)

CLOSE_TIMEOUT = 10.0  # seconds to wait for the step in progress; the memory is freed when it ends


class EmbeddedEngine:
    def __init__(self, start: Callable[[], Worker], tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._loop: asyncio.AbstractEventLoop | None = None
        self._streams: dict[Sequence, Stream] = {}  # used on the loop only
        self._compiling: dict[Sequence, asyncio.Future[Guide]] = {}  # likewise
        self._compiler = ThreadPoolExecutor(1, "embedded-grammars")
        self._guides: Guides | None = None  # used on the compiler's thread only
        self._arrivals: deque[Sequence] = deque()
        self._wake = threading.Event()
        self._worker: Worker | None = None
        self._ended: str | None = None  # why no more requests are taken
        ready: Future[Description] = Future()
        self._thread = threading.Thread(target=self._main, args=(start, ready), name="embedded", daemon=True)
        self._thread.start()
        try:
            self.description = ready.result()
        except BaseException:
            self._ended = "The engine did not start."
            self._wake.set()
            raise

    def generate(self, request: Request) -> Stream:
        self._loop = asyncio.get_running_loop()
        if error := self._refusal(request):
            stream = Stream()
            stream.fail(error)
            return stream
        sequence = Sequence(request)
        stream = self._streams[sequence] = Stream(partial(self._abort, sequence))
        if request.constraint is None:
            self._submit(sequence)
        else:
            compiling = self._compiling[sequence] = self._loop.run_in_executor(
                self._compiler, self._compile, request.constraint, request.sampling.eos_token_ids
            )
            compiling.add_done_callback(partial(self._compiled, sequence))
        return stream

    def report(self) -> Report:
        worker = self._worker
        if worker is None or self._ended:
            return Report(alive=False)
        scheduler = worker.scheduler
        return Report(
            running=len(scheduler.running),
            waiting=len(self._compiling) + len(self._arrivals) + len(scheduler.waiting),
            kv_used_tokens=scheduler.blocks.used_tokens,
            kv_capacity_tokens=scheduler.blocks.capacity_tokens,
        )

    async def close(self) -> None:
        self._end("The engine was closed.")
        await asyncio.to_thread(self._thread.join, CLOSE_TIMEOUT)

    def _refusal(self, request: Request) -> EngineError | None:
        """The caller checks these too, but on a GPU one bad index would poison every request."""
        if self._ended:
            return EngineUnavailable(self._ended)
        limits, prompt = self.description, request.prompt_ids
        if request.adapter is not None and request.adapter not in limits.adapters:
            return RequestRejected(f"There is no adapter named {request.adapter!r}.")
        if not prompt or min(prompt) < 0 or max(prompt) >= limits.vocab_size:
            return RequestRejected(f"The prompt must hold token ids from 0 to {limits.vocab_size - 1}.")
        if len(prompt) + request.sampling.max_tokens > limits.context_length:
            return RequestRejected(f"The prompt and output must fit in {limits.context_length} tokens.")
        return None

    def _compile(self, constraint: Constraint, eos_token_ids: tuple[int, ...]) -> Guide:
        from engine.constraints.guide import Guides

        guides = self._guides = self._guides or Guides(self._tokenizer, self.description.vocab_size)
        return guides.start(constraint, eos_token_ids)

    def _compiled(self, sequence: Sequence, compiling: asyncio.Future[Guide]) -> None:
        wanted = self._compiling.pop(sequence, None) is not None
        if compiling.cancelled():
            return
        if error := compiling.exception():
            if not isinstance(error, EngineError):
                log.error("A constraint could not be prepared", exc_info=error)
                error = EngineError(f"The constraint could not be prepared: {error}")
            self._deliver([(sequence, error)])
        elif wanted:
            sequence.guide = compiling.result()
            self._submit(sequence)

    def _submit(self, sequence: Sequence) -> None:
        self._arrivals.append(sequence)
        self._wake.set()

    def _abort(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)
        if compiling := self._compiling.pop(sequence, None):
            compiling.cancel()
        sequence.aborted = True

    def _deliver(self, outcomes: list[Outcome]) -> None:
        for sequence, outcome in outcomes:
            if (stream := self._streams.get(sequence)) is None:
                continue
            if isinstance(outcome, EngineError):
                del self._streams[sequence]
                stream.fail(outcome)
            else:
                if outcome.finish:
                    del self._streams[sequence]
                stream.put(outcome)

    def _end(self, reason: str) -> None:
        self._ended = self._ended or reason
        self._wake.set()
        self._compiler.shutdown(wait=False, cancel_futures=True)
        self._compiling.clear()
        self._guides = None
        self._deliver([(sequence, EngineUnavailable(self._ended)) for sequence in self._streams])

    # The rest runs on the engine's thread.

    def _main(self, start: Callable[[], Worker], ready: Future[Description]) -> None:
        # Loading here too leaves the process with one OpenMP team. With two, its threads outnumber the
        # cores and stop spinning between operators, which slows every step.
        try:
            self._worker = start()
        except BaseException as error:
            ready.set_exception(error)
            return
        return_freed_memory()
        ready.set_result(self._worker.description)
        try:
            self._serve(self._worker)
        except BaseException as error:
            log.exception("The embedded engine stopped")
            self._ended = f"The engine stopped: {error}"
            self._call_on_loop(partial(self._end, self._ended))
        self._worker = None
        self._arrivals.clear()
        gc.collect()  # a model and its hooks refer to each other
        return_freed_memory()

    def _serve(self, worker: Worker) -> None:
        while not self._ended:
            while self._arrivals:
                worker.scheduler.waiting.append(self._arrivals.popleft())
            if worker.scheduler.idle:
                self._wake.wait()
                self._wake.clear()
            elif outcomes := worker.step():
                self._call_on_loop(partial(self._deliver, outcomes))

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is reading
                self._loop.call_soon_threadsafe(callback)
