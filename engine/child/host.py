"""The child's side: load the engine, and run the parent's jobs on it until the parent hangs up."""

from __future__ import annotations

import asyncio
import fcntl
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any, cast

from engine.child.channel import Channel, Orders, Results, frame, read_frame
from engine.errors import EngineError, EngineUnavailable, RequestRejected, StartupError
from engine.load import load_encoder, load_engine
from engine.protocol import Encoder, EncoderInput, Engine, Report, Request, Step
from engine.stream import Stream

REPORT_SECONDS = 0.05  # how often to look for a change in the engine's report
HEARTBEAT_SECONDS = 0.5

logger = logging.getLogger(__name__)


def main() -> None:
    connection, lifeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    del sys.argv[1:]
    connection.set_inheritable(False)
    os.set_inheritable(lifeline, False)
    _die_with_parent(lifeline)
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process, but the parent drains
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which the engine's workers would inherit
    config, pickled_tokenizer, log_level = read_frame(connection)
    logging.basicConfig(format="%(levelname)s %(name)s[%(process)d]: %(message)s")
    logging.getLogger("engine").setLevel(log_level)
    try:
        engine = (
            load_engine(config, pickle.loads(pickled_tokenizer))
            if pickled_tokenizer
            else load_encoder(config)
        )
    except Exception as error:
        if not isinstance(error, StartupError):
            logger.exception("The engine could not start")
            error = StartupError(f"The engine could not start: {error!r}")
        connection.sendall(frame(StartupError(str(error))))
        return
    connection.sendall(frame(engine.description))
    asyncio.run(_serve(engine, connection))


def _die_with_parent(lifeline: int) -> None:
    """Kill this process group when the pipe closes. PR_SET_PDEATHSIG would follow a thread, not a process."""
    if sys.platform == "linux":  # the kernel does it, even while a stuck library holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


async def _serve(engine: Engine | Encoder, connection: socket.socket) -> None:
    try:
        await Host(engine).serve(connection)
    finally:
        await engine.close()


class Host:
    def __init__(self, engine: Engine | Encoder) -> None:
        self._engine = engine
        self._channel = Channel(self._collect, self._receive)
        self._aborts: dict[int, Callable[[], object]] = {}  # of every live job
        self._ready: dict[int, Stream] = {}  # steps stay in their streams until the socket has room
        self._finished: list[tuple[int, Any, bool]] = []
        self._step_fields = attrgetter(*(field.name for field in fields(Step)))  # a tuple pickles faster
        self._reported = Report()
        self._reported_at = 0.0

    async def serve(self, connection: socket.socket) -> None:
        await self._channel.open(connection)
        while not self._channel.lost.done():
            quiet = time.monotonic() - self._reported_at
            if quiet > HEARTBEAT_SECONDS or self._engine.report() != self._reported:
                self._channel.wake()
            await asyncio.wait([self._channel.lost], timeout=REPORT_SECONDS)

    def _receive(self, orders: Orders) -> None:
        jobs, aborted = orders
        for number in aborted:
            self._ready.pop(number, None)
            if abort := self._aborts.pop(number, None):
                abort()
        for number, job in jobs.items():
            if isinstance(job, Request):
                self._generate(number, job)
            else:
                self._aborts[number] = asyncio.create_task(self._encode(number, job)).cancel
        self._channel.wake()

    def _generate(self, number: int, request: Request) -> None:
        try:
            stream = cast(Engine, self._engine).generate(request)
        except Exception as error:  # Left to rise, it would close the channel, and so fail every request.
            logger.exception("The engine could not start a request")
            self._finished.append((number, _portable(error), True))
            return
        self._aborts[number] = stream.close
        stream.on_ready = partial(self._mark_ready, number, stream)
        self._ready[number] = stream  # it may have failed already

    def _mark_ready(self, number: int, stream: Stream) -> None:
        self._ready[number] = stream
        self._channel.wake()

    async def _encode(self, number: int, inputs: list[EncoderInput]) -> None:
        output: object
        try:
            output = await cast(Encoder, self._engine).encode(inputs)
        except Exception as error:
            output = _portable(error)
        self._finished.append((number, output, True))
        self._aborts.pop(number, None)
        self._channel.wake()

    def _collect(self) -> Results:
        results, self._finished = self._finished, []
        ready, self._ready = self._ready, {}
        for number, stream in ready.items():
            try:
                while (step := stream.take()) is not None:  # a failure follows the last output
                    results.append((number, self._step_fields(step), step.finish is not None))
            except EngineError as error:
                results.append((number, _portable(error), True))
            if stream.ended:
                self._aborts.pop(number)()
        self._reported, self._reported_at = self._engine.report(), time.monotonic()
        return results, self._reported


def _portable(error: Exception) -> EngineError:
    """The same failure, in a class that the parent can unpickle without the engine's libraries."""
    kind = next(
        (kind for kind in (RequestRejected, EngineUnavailable) if isinstance(error, kind)), EngineError
    )
    return kind(str(error))
