"""Sharing one encoder between requests.

Requests take turns to lead a batch. The leader's longest input sets the batch's width, and every request may
add inputs of a similar length. Batches run one at a time, on a thread.
"""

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

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Job:
    """One call of `encode`."""

    inputs: Sequence[EncoderInput]
    todo: list[int]  # indexes of the inputs that have not run, the longest last
    rows: NDArray[np.float32]
    done: asyncio.Future[None]

    @property
    def next_length(self) -> int:
        return len(self.inputs[self.todo[-1]].token_ids)


_Batch = dict[_Job, list[int]]  # for each job, the indexes of its inputs in the batch


class BatchingEncoder:
    """Its queue holds only the calls that are still waiting. The frontend's admission bounds their number."""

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
        self._jobs: deque[_Job] = deque()  # the first one leads the next batch
        self._running: _Batch = {}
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
        running = len([job for job in self._jobs if job in self._running])
        return Report(alive=self._run is not None, running=running, waiting=len(self._jobs) - running)

    async def close(self) -> None:
        self._run = None  # this was the last reference to the model
        for job in self._jobs:
            if not job.done.done():
                job.done.set_exception(EngineUnavailable("The model has been closed."))
        if self._worker:
            await asyncio.wait([self._worker], timeout=CLOSE_SECONDS)

    async def _work(self) -> None:
        while True:
            batch = self._next_batch()
            if not batch:
                return
            self._running = batch
            leader = next(iter(batch))
            await self._run_batch(batch)
            self._running = {}
            # The leader goes to the back of the queue, behind any job that arrived during its batch.
            if leader in self._jobs:
                self._jobs.remove(leader)
                self._jobs.append(leader)

    def _next_batch(self) -> _Batch:
        """Take one input from each job in turn, while its next input fills half to all of the width."""
        turns = deque(job for job in self._jobs if job.todo and not job.done.done())
        if not turns:
            return {}
        width = max(1, turns[0].next_length)
        rows_left = max(1, min(self._max_rows, self._max_tokens // width))
        batch: _Batch = {}
        while turns and rows_left:
            job = turns.popleft()
            if not job.todo:
                continue
            if batch and not width / 2 <= job.next_length <= width:
                continue
            batch.setdefault(job, []).append(job.todo.pop())
            turns.append(job)
            rows_left -= 1
        return batch

    async def _run_batch(self, batch: _Batch) -> None:
        if self._run is None:
            return
        inputs = []
        for job, indexes in batch.items():
            inputs += [job.inputs[index] for index in indexes]
        try:
            rows = await asyncio.to_thread(self._run, inputs)
        except Exception as error:
            for job, indexes in batch.items():
                if len(batch) > 1:
                    # Run each job's share alone, so that only the job at fault fails.
                    await self._run_batch({job: indexes})
                elif not job.done.done():
                    log.exception("The model failed on a batch")
                    job.done.set_exception(EngineError(f"The model failed: {error}"))
            return
        for job, indexes in batch.items():
            job.rows[indexes] = rows[: len(indexes)]
            rows = rows[len(indexes) :]
            if not job.todo and not job.done.done():
                job.done.set_result(None)
