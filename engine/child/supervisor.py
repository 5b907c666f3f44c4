"""The parent's side: pass jobs to the child, notice its death, and start another."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from engine.child.channel import Channel, Orders, Results
from engine.child.process import Process
from engine.config import EngineConfig
from engine.errors import EngineUnavailable, StartupError
from engine.protocol import Report

GRACE_SECONDS = 20.0  # for a child to close its engine, before it is killed
WATCH_SECONDS = 0.5
FIRST_DELAY_SECONDS = 0.5  # before a restart; it doubles each time
LONGEST_DELAY_SECONDS = 60.0  # a child that lives this long resets the delay

logger = logging.getLogger(__name__)


class Supervisor:
    """Built by a blocking call on any thread; it joins the event loop on which it is first used."""

    def __init__(self, config: EngineConfig, pickled_tokenizer: bytes | None) -> None:
        self._start_process = partial(Process, config, pickled_tokenizer)
        self._model = config.model
        self._stall_timeout = config.stall_timeout
        self._process = self._start_process()
        self.description = self._process.wait_until_ready()
        self._numbers = count()
        self._receivers: dict[int, Callable[[Any], None]] = {}  # of every live job
        self._unsent: dict[int, object] = {}
        self._aborted: list[int] = []
        self._report = Report()
        self._outage: str | None = None  # why jobs are refused
        self._silence = 0.0
        self._channel: Channel | None = None
        self._task: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    def submit(self, job: object, receive: Callable[[Any], None]) -> int:
        """`receive` is given each output, or an `EngineError`. Returns the number to abort the job by."""
        number = next(self._numbers)
        if self._outage:
            receive(EngineUnavailable(self._outage))
        else:
            self._receivers[number], self._unsent[number] = receive, job
            self._wake()
        return number

    def abort(self, number: int) -> None:
        if self._receivers.pop(number, None) and self._unsent.pop(number, None) is None:
            self._aborted.append(number)
            self._wake()

    def report(self) -> Report:
        self._join_loop()
        return self._report

    async def close(self) -> None:
        if self._closing is None:
            grace = 0.0 if self._outage else GRACE_SECONDS
            self._fail_all("The engine has been closed.", recovers=False)
            self._closing = asyncio.create_task(self._stop(grace))
        await asyncio.shield(self._closing)

    async def _stop(self, grace: float) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await asyncio.to_thread(self._process.stop, grace)

    def _join_loop(self) -> None:
        if self._task is None and self._closing is None:
            self._task = asyncio.get_running_loop().create_task(self._supervise())

    def _wake(self) -> None:
        self._join_loop()
        if self._channel:
            self._channel.wake()

    def _collect(self) -> Orders:
        orders, self._unsent, self._aborted = (self._unsent, self._aborted), {}, []
        return orders

    def _receive(self, message: Results) -> None:
        if self._outage:
            return
        results, report = message
        self._silence = 0.0
        for number, output, last in results:
            if receive := self._receivers.pop(number, None) if last else self._receivers.get(number):
                receive(output)
        if report.alive or report.recovers:
            self._report = report
        else:
            self._fail_all("The engine died, and is being restarted.", recovers=True)

    def _fail_all(self, reason: str, *, recovers: bool) -> None:
        self._outage, self._report = reason, Report(alive=False, recovers=recovers)
        receivers, self._receivers, self._unsent, self._aborted = self._receivers, {}, {}, []
        for receive in receivers.values():
            receive(EngineUnavailable(reason))

    async def _supervise(self) -> None:
        delay = FIRST_DELAY_SECONDS
        while True:
            started = time.monotonic()
            await self._watch()
            if self._closing:
                return
            self._fail_all("The engine died, and is being restarted.", recovers=True)
            stalled = self._silence > self._stall_timeout
            await asyncio.to_thread(self._process.stop, 0.0 if stalled else GRACE_SECONDS)
            logger.error(
                "%s: the engine's process %s and will be restarted",
                self._model,
                "stalled" if stalled else self._process.fate(),
            )
            if time.monotonic() - started > LONGEST_DELAY_SECONDS:
                delay = FIRST_DELAY_SECONDS
            while self._outage:
                await asyncio.sleep(delay)
                delay = min(2 * delay, LONGEST_DELAY_SECONDS)
                await self._restart()

    async def _watch(self) -> None:
        """Carry messages until the child exits, reports its engine dead, or falls silent."""
        channel = self._channel = Channel(self._collect, self._receive)
        self._silence = 0.0
        try:
            await channel.open(self._process.socket)
            channel.wake()
            while not (channel.lost.done() or self._outage or self._process.fate()):
                await asyncio.wait([channel.lost], timeout=WATCH_SECONDS)
                self._silence += WATCH_SECONDS  # counted in turns, so that a pause of our own is not blamed
                if self._silence > self._stall_timeout:
                    return
        except OSError as error:
            logger.error("%s: cannot talk to the engine's process: %s", self._model, error)
        finally:
            self._channel = None
            channel.close()

    async def _restart(self) -> None:
        try:
            self._process = self._start_process()
            self.description = await asyncio.to_thread(self._process.wait_until_ready)
        except (StartupError, OSError) as error:
            logger.error("%s: the engine could not be restarted: %s", self._model, error)
        except asyncio.CancelledError:
            self._process.kill()  # which frees the waiting thread
            raise
        else:
            if self._closing is None:
                self._outage, self._report = None, Report()
                logger.info("%s: the engine has been restarted", self._model)
