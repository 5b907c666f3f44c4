"""The engine: one gRPC stream for each request, since cancelling its stream is how Triton aborts one."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, get_args

import grpc
from tritonclient.grpc import InferRequestedOutput
from tritonclient.grpc.aio import InferenceServerClient

from engine.config import EngineConfig
from engine.constraints.check import prepare_request
from engine.errors import EngineError, EngineUnavailable, RequestRejected
from engine.protocol import Description, Feature, Report, Request, Sampling
from engine.remote_triton.address import Address
from engine.remote_triton.backend import Backend, Reader
from engine.remote_triton.model import decode
from engine.remote_triton.watch import Watch
from engine.stream import Stream

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 256  # Triton's own max_batch_size bounds one message, not the requests in flight
SILENCE = 10.0  # seconds after which a stream from an unreachable server is given up
LINGER = 1.0  # seconds for the server to close a finished stream, so that it does not record a cancellation
FEATURES: frozenset[Feature] = frozenset(get_args(Feature))
CLOSED = "The engine has been closed."
DOWN = "The Triton server or its model is not available. The engine reconnects by itself."
GONE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.NOT_FOUND)
# Triton reports a request's failure inside the stream, as words with no code.
GONE_WORDS = re.compile(
    r"Request for unknown model|Server (is stopping|not ready)|Exceeds maximum queue size"
    r"|server is shutting down|queue is full"  # the same, from our own KServe endpoint
)


@dataclass(slots=True, eq=False)
class Call:
    stream: Stream = field(init=False)
    task: asyncio.Task[None] = field(init=False)
    streams: bool
    heard: float | None = None  # when its latest response came

    def fail(self, error: EngineError) -> None:
        self.stream.fail(error)
        self.task.cancel()


class TritonEngine:
    def __init__(self, config: EngineConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self._config = config
        self._address = Address.parse(config.triton_url)
        self._calls: set[Call] = set()
        self._closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._client: Any = None  # bound to the loop, so made by the first request
        self._description: Description | None = None
        self._watch = Watch(self._address, config, tokenizer, self._on_unreachable)

    @property
    def description(self) -> Description:
        """Fixed once the model is found. Until then it claims everything, so that no request is blamed."""
        if self._description:
            return self._description
        config, found = self._config, self._watch.first
        description = Description(
            config.context_length,
            config.vocab_size,
            found.features() if found else FEATURES,
            config.max_batch_size or DEFAULT_BATCH_SIZE,
            text_level=bool(found and found.text_level),
            grammar_backend="xgrammar",
        )
        self._description = description if found else None
        return description

    def generate(self, request: Request) -> Stream:
        backend = self._watch.backend
        if self._closed or backend is None:
            return _failed(EngineUnavailable(CLOSED if self._closed else DOWN))
        if backend.text_level and request.prompt_text is None:  # it was prepared before the model was found
            return _failed(EngineUnavailable("The Triton model has only just become ready. Try again."))
        if lacking := _features_used(request) - self.description.features:
            return _failed(RequestRejected(f"The Triton model cannot honour {', '.join(sorted(lacking))}."))
        if self._client is None:
            self._loop = asyncio.get_running_loop()
            self._client = InferenceServerClient(**self._address.client_arguments(patient=True))
        call = Call(backend.streams)
        call.task = asyncio.create_task(self._run(call, backend, request))
        call.stream = Stream(call.task.cancel)
        self._calls.add(call)
        call.task.add_done_callback(lambda _: self._calls.discard(call))
        return call.stream

    def report(self) -> Report:
        alive = not self._closed and self._watch.backend is not None
        # As far as can be told from here, a streaming request waits until its first response.
        running = sum(call.heard is not None or not call.streams for call in self._calls)
        return Report(alive, running, len(self._calls) - running, recovers=not alive and not self._closed)

    async def close(self) -> None:
        self._closed = True
        self._watch.stop()
        calls = list(self._calls)
        for call in calls:
            call.fail(EngineUnavailable(CLOSED))
        await asyncio.gather(*(call.task for call in calls), return_exceptions=True)
        client, self._client = self._client, None
        if client is not None:
            await client.close()

    async def _run(self, call: Call, backend: Backend, request: Request) -> None:
        responses = None
        try:
            request = await prepare_request(request, self.description.grammar_backend)
            responses = self._client.stream_infer(_once(_message(backend, request)))
            await _relay(responses, backend.reader(request), call)
        except grpc.RpcError as error:
            call.stream.fail(_failure(error.details() or "", error.code()))
        except EngineError as error:
            call.stream.fail(error)
        except Exception as error:  # such as a tensor of a type that no backend sends
            logger.exception("Cannot exchange tensors with the Triton model %s", backend.model.name)
            call.stream.fail(EngineError(f"Cannot exchange tensors with the Triton model: {error}"))
        finally:
            call.stream.fail(
                EngineUnavailable(DOWN)
            )  # gRPC ends some broken calls by cancelling their reader
            if responses is not None:
                responses.cancel()

    def _on_unreachable(self) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._fail_silent_calls)

    def _fail_silent_calls(self) -> None:
        """A draining server takes no new calls but still feeds its streams, which are left to finish."""
        now = time.monotonic()
        for call in self._calls:
            if call.heard is None or now - call.heard > SILENCE:
                call.fail(EngineUnavailable(DOWN))


async def _relay(responses: Any, reader: Reader, call: Call) -> None:
    async for result, error in responses:
        call.heard = time.monotonic()
        if error is not None:
            raise _failure(error.message())
        step = reader.read(decode(result.get_response()))
        if step.token_ids or step.text or step.finish:
            call.stream.put(step)
        if step.finish:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(anext(responses, None), LINGER)
            return
    if call.heard is None:
        raise EngineError("The Triton server closed the stream without a response.")
    call.stream.put(reader.end())


def _message(backend: Backend, request: Request) -> dict[str, Any]:
    model = backend.model
    return {
        "model_name": model.name,
        "inputs": model.encode(backend.values(request)),
        "outputs": [InferRequestedOutput(name) for name in backend.outputs if name in model.outputs],
    }


async def _once(message: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    """With nothing more to read, the server closes the stream after the request's last response."""
    yield message


def _failure(message: str, code: grpc.StatusCode | None = None) -> EngineError:
    logger.warning("A request to the Triton server failed: %s", message)
    if code in GONE_CODES or GONE_WORDS.search(message):
        return EngineUnavailable(DOWN)
    last_line = message.strip().rpartition("\n")[2][:500]  # the BLS model sends a whole traceback
    kind = RequestRejected if code == grpc.StatusCode.INVALID_ARGUMENT else EngineError
    return kind(f"The Triton server failed the request: {last_line}")


def _features_used(request: Request) -> set[str]:
    sampling, neutral = request.sampling, Sampling(1)
    used: set[str] = {
        name for name in FEATURES if getattr(sampling, name, None) != getattr(neutral, name, None)
    }
    if set(sampling.stop_token_ids) <= set(sampling.eos_token_ids):
        used.discard("stop_token_ids")
    return used | {request.constraint.kind} if request.constraint else used


def _failed(error: EngineError) -> Stream:
    stream = Stream()
    stream.fail(error)
    return stream
