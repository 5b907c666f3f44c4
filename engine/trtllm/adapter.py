"""The engine protocol over a running `LLM`: a task for each request, a watchdog, and shutdown."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from engine.errors import EngineError, EngineUnavailable, RequestRejected
from engine.protocol import Description, Report, Request
from engine.stream import Stream
from engine.threads import in_daemon_thread
from engine.trtllm.blocking import force_exit_if_stuck
from engine.trtllm.constraints import ConstraintChecker
from engine.trtllm.results import ResultReader
from engine.trtllm.stats import StatsPoller
from engine.trtllm.submission import Submitter

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT = 20.0  # seconds
WATCH_INTERVAL = 1.0  # seconds, at most
BURST = 16  # responses that one request may read in a row: a result with a backlog never suspends


class TrtllmEngine:
    def __init__(
        self,
        llm: Any,
        submitter: Submitter,
        stats: StatsPoller,
        description: Description,
        guided_backend: str | None,
        stall_timeout: float,
    ) -> None:
        self.description = description
        self._llm = llm  # it shuts down when nothing refers to it
        self._submitter = submitter
        self._stats = stats
        self._constraints = ConstraintChecker(guided_backend)
        self._stall_timeout = stall_timeout
        self._open: dict[asyncio.Task[None], Stream] = {}
        self._submitted = 0  # requests that the engine has now
        self._responses = 0  # ever read
        self._unavailable: str | None = None  # why, once it is dead or closed
        self._watchdog: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    def generate(self, request: Request) -> Stream:
        if self._unavailable:
            stream = Stream()
            stream.fail(EngineUnavailable(self._unavailable))
            return stream
        self._start_watchdog()
        stream = Stream(lambda: task.cancel())
        task = asyncio.create_task(self._serve(request, stream))
        self._open[task] = stream
        task.add_done_callback(self._open.pop)
        return stream

    def report(self) -> Report:
        stats = self._stats.latest
        if self._unavailable:
            return Report(alive=False, kv_capacity_tokens=stats.kv_capacity_tokens)
        with suppress(RuntimeError):  # no loop runs yet
            self._start_watchdog()
        # An idle engine sends no statistics, so its last ones are believed only as far as requests remain.
        live = len(self._open)
        waiting = max(min(stats.queued, live), live - self.description.max_batch_size)
        return Report(
            running=live - waiting,
            waiting=waiting,
            kv_used_tokens=stats.kv_used_tokens if live else 0,
            kv_capacity_tokens=stats.kv_capacity_tokens,
        )

    async def close(self) -> None:
        if self._closing is None:
            self._become_unavailable("The engine is closed.")
            self._closing = asyncio.create_task(self._shut_down())
        await asyncio.shield(self._closing)

    # One request

    async def _serve(self, request: Request, stream: Stream) -> None:
        try:
            self._submitter.check(request)
            if request.constraint:
                await self._constraints.check(request.constraint)
            generated = await self._relay(request, stream)
            if not stream.ended:
                await self._relay(request, stream, generated)
        except EngineError as error:
            stream.fail(error)
        except Exception as error:
            logger.exception("A request failed in the TensorRT-LLM adapter")
            stream.fail(EngineError(f"The TensorRT-LLM adapter failed: {error!r}"))

    async def _relay(self, request: Request, stream: Stream, generated: Sequence[int] = ()) -> list[int]:
        """Submit, and pass on steps. If the stream is left open, returns the tokens to continue from."""
        submitter = self._submitter
        wanted = request.sampling.max_tokens - len(generated)
        limit = wanted if generated else submitter.masked_tokens(request) or wanted
        ending, end_id = submitter.ending_ids(request), submitter.end_id(request)
        read = ResultReader(request, ending, end_id, limit, first=not generated).read
        result = self._submit(request, generated)
        self._submitted += 1
        try:
            while True:
                for _ in range(BURST):
                    try:
                        await result.__anext__()
                    except Exception as error:
                        raise self._failure(error) from error
                    self._responses += 1
                    if (step := read(result)) is None:
                        continue
                    if step.finish is None:
                        stream.put(step)
                        continue
                    tokens: list[int] = result.outputs[0].token_ids[:limit]
                    if step.finish == "length" and len(tokens) == limit < wanted:
                        step.finish = None
                    stream.put(step)
                    return tokens
                await asyncio.sleep(0)
        finally:
            self._submitted -= 1
            self._abort(result)

    def _submit(self, request: Request, generated: Sequence[int]) -> Any:
        try:
            arguments = self._submitter.prepare(request, generated)
        except ValueError as error:
            raise RequestRejected(f"TensorRT-LLM refused the request: {error}") from error
        if not self._healthy():  # a send to a dead worker can block the loop
            raise self._die("its health check failed")
        try:
            return self._submitter.submit(arguments)
        except Exception as error:
            # A dead worker's own exception, of any type, can surface here.
            if isinstance(error, ValueError | self._submitter.request_error) and self._healthy():
                raise RequestRejected(f"TensorRT-LLM refused the request: {error}") from error
            raise self._die(repr(error)) from error

    def _failure(self, error: Exception) -> EngineError:
        if not isinstance(error, self._submitter.request_error):
            return self._die(repr(error))
        if str(error).startswith("Guided decoding error"):
            return RequestRejected(str(error))
        return EngineError(f"TensorRT-LLM failed the request: {error}")

    def _abort(self, result: Any) -> None:
        """Nothing is read afterwards: a request that was still queued never gets another response."""
        if result.finished or self._unavailable:  # shutting down aborts whatever is left
            return
        try:
            result.abort()
        except Exception as error:
            logger.warning("Cannot abort a TensorRT-LLM request: %r", error)

    # The engine's life

    def _healthy(self) -> bool:
        """The call is private, missing from early releases, and in 1.2 may vouch for a dead engine."""
        check = getattr(self._llm, "_check_health", None)
        try:
            return check is None or bool(check())
        except Exception:
            logger.exception("TensorRT-LLM's health check raised")
            return False

    def _start_watchdog(self) -> None:
        if self._watchdog is None or self._watchdog.done():
            self._watchdog = asyncio.get_running_loop().create_task(self._watch())

    async def _watch(self) -> None:
        """Only progress resets the clock, so clients that give up and retry cannot hide a hang.

        It counts ticks, not elapsed time, so a pause of this process is not blamed on the engine.
        """
        interval = min(WATCH_INTERVAL, self._stall_timeout / 4)
        seen, stalled = (0, 0), 0.0
        while True:
            await asyncio.sleep(interval)
            progress = (self._responses, self._stats.latest.prefill_tokens)
            if progress != seen:
                seen, stalled = progress, 0.0
            elif self._submitted:
                stalled += interval
            if stalled > self._stall_timeout:
                self._die(f"it made no progress for {self._stall_timeout:g} s")
            elif not self._healthy():
                self._die("its health check failed")

    def _die(self, cause: str) -> EngineUnavailable:
        message = f"TensorRT-LLM has stopped working: {cause}."
        if not self._unavailable:
            logger.error("%s", message)
        self._become_unavailable(message)
        return EngineUnavailable(message)

    def _become_unavailable(self, message: str) -> None:
        self._unavailable = self._unavailable or message
        if self._watchdog:
            self._watchdog.cancel()
        for task, stream in list(self._open.items()):
            task.cancel()
            stream.fail(EngineUnavailable(self._unavailable))

    async def _shut_down(self) -> None:
        def stop() -> None:
            self._stats.stop()
            try:
                self._llm.shutdown()
            except Exception as error:
                logger.warning("TensorRT-LLM did not shut down cleanly: %r", error)

        stopping = in_daemon_thread(stop, "trtllm-shutdown")
        try:
            await asyncio.wait([asyncio.wrap_future(stopping)], timeout=SHUTDOWN_TIMEOUT)
        finally:
            if not stopping.done():
                logger.error("TensorRT-LLM has not shut down; its GPU memory may stay in use until exit")
                force_exit_if_stuck(stopping)
