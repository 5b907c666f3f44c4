"""Where work that grows with a request's size runs, so that it stalls neither the loop nor small requests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from openai_frontend.errors import RateLimited

T = TypeVar("T")

INLINE_SIZE = 16_000  # characters, or the like: under this, a thread costs more than it saves
LARGE_SIZE = 1_000_000  # from this, one at a time: tokenizing takes a hundred times the text in memory
MAX_PENDING = 1024
MAX_PENDING_SIZE = 256_000_000


class Workers:
    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(2, "prepare")
        self._large = ThreadPoolExecutor(1, "prepare-large")
        self._pending = 0
        self._pending_size = 0

    async def run(self, size: int, work: Callable[[], T]) -> T:
        if size < INLINE_SIZE:
            return work()
        large = size >= LARGE_SIZE
        if self._pending >= MAX_PENDING or (large and self._pending_size > MAX_PENDING_SIZE):
            message = "The server is busy with other large requests. Please retry."
            raise RateLimited(message, code="queue_full", headers={"retry-after": "1"})
        self._pending += 1
        self._pending_size += size
        try:
            pool = self._large if large else self._ordinary
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            self._pending -= 1
            self._pending_size -= size

    def close(self) -> None:
        for pool in (self._ordinary, self._large):
            pool.shutdown(wait=False, cancel_futures=True)
