"""Sharing one model between requests: batches of similar length, taken in turn, run in a thread."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import EngineError, EngineUnavailable
from engine.protocol import EncoderDescription, EncoderInput, Report

if TYPE_CHECKING:
    from numpy.typing import NDArray

CLOSE_SECONDS = 10.0  # to wait for the batch that is running

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Job:
    inputs: Sequence[EncoderInput]
    todo: list[int]  # indexes of the inputs that have not run, the longest last
    rows: NDArray[np.float32]
    done: asyncio.Future[None]

    @property
    def next_length(self) -> int:
        return len(self.inputs[self.todo[-1]].token_ids)


Batch = dict[_Job, list[int]]


class BatchingEncoder:
    """Holds only the inputs of callers who are still waiting, and the caller bounds those."""

    def __init__(
        self,
        run: Callable[[list[EncoderInput]], NDArray[np.float32]],
        description: EncoderDescription,
        max_tokens: int,
        max_rows: int,
    ) -> None:
        """`max_tokens` counts padding. An input that is longer runs alone."""
        self.description = description
        self._run: Callable[[list[EncoderInput]], NDArray[np.float32]] | None = run
        self._max_tokens = max_tokens
        self._max_rows = max_rows
        self._jobs: deque[_Job] = deque()  # the first chooses the next batch's length
        self._running: Batch = {}
        self._worker: asyncio.Task[None] | None = None

    async def encode(self, inputs: Sequence[EncoderInput]) -> NDArray[np.float32]:
        if self._run is None:
            raise EngineUnavailable("The model has been closed.")
        rows = np.empty((len(inputs), self.description.dimensions), np.float32)
        if not inputs:
            return rows
        by_length = sorted(range(len(inputs)), key=lambda index: len(inputs[index].token_ids))
        job = _Job(inputs, by_length, rows, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            await job.done
        finally:
            self._jobs.remove(job)
        return rows

    def report(self) -> Report:
        running = sum(job in self._running for job in self._jobs)
        return Report(alive=self._run is not None, running=running, waiting=len(self._jobs) - running)

    async def close(self) -> None:
        self._run = None  # which lets go of the model
        for job in self._jobs:
            if not job.done.done():
                job.done.set_exception(EngineUnavailable("The model has been closed."))
        if self._worker:
            await asyncio.wait([self._worker], timeout=CLOSE_SECONDS)

    async def _work(self) -> None:
        while batch := self._next_batch():
            self._running = batch
            leader = next(iter(batch))
            await self._run_batch(batch)
            self._running = {}
            if leader in self._jobs:  # behind those who arrived meanwhile, too
                self._jobs.remove(leader)
                self._jobs.append(leader)

    def _next_batch(self) -> Batch:
        """One input from each job in turn, among those at least half as long as the first job's."""
        turns = deque(job for job in self._jobs if job.todo and not job.done.done())
        batch: Batch = {}
        if turns:
            width = max(1, turns[0].next_length)
            room = max(1, min(self._max_rows, self._max_tokens // width))
            while turns and room:
                job = turns.popleft()
                if job.todo and (not batch or width <= 2 * job.next_length <= 2 * width):
                    batch.setdefault(job, []).append(job.todo.pop())
                    turns.append(job)
                    room -= 1
        return batch

    async def _run_batch(self, batch: Batch) -> None:
        if self._run is None:
            return
        try:
            rows = await asyncio.to_thread(self._run, [job.inputs[i] for job in batch for i in batch[job]])
        except Exception as error:
            for job, indexes in batch.items():
                if len(batch) > 1:  # alone, only the job at fault fails
                    await self._run_batch({job: indexes})
                elif not job.done.done():
                    logger.exception("The model failed on a batch")
                    job.done.set_exception(EngineError(f"The model failed: {error}"))
            return
        for job, indexes in batch.items():
            job.rows[indexes], rows = rows[: len(indexes)], rows[len(indexes) :]
            if not job.todo and not job.done.done():
                job.done.set_result(None)
