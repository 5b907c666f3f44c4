"""The state behind rates: for each caller, a bucket of requests and a bucket of tokens.

A bucket holds one minute's allowance and refills evenly. It gives whatever is asked while it holds at
least one, so tokens can go into debt, which the refill pays off.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from openai_frontend.operations.exchange import Caller


class Levels(NamedTuple):
    """After a `take`. The level of a rate that the caller does not have means nothing."""

    granted: bool
    requests: float
    tokens: float


class Buckets(Protocol):
    async def take(self, caller: Caller, requests: int, tokens: int) -> Levels:
        """Take both or neither, in one step. The bucket of requests is consulted only if some are asked."""

    def adjust(self, caller: Caller, tokens: int) -> None:
        """Take more tokens whatever the level, or give some back if negative. Does not wait."""

    async def close(self) -> None: ...


class LocalBuckets:
    """In this process's memory: one entry for each key that has a rate."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._state: dict[str, tuple[float, float, float]] = {}  # requests, tokens, and when

    async def take(self, caller: Caller, requests: int, tokens: int) -> Levels:
        request_level, token_level, now = self._refilled(caller)
        if (requests and caller.requests_per_minute and request_level < 1) or (
            caller.tokens_per_minute and token_level < 1
        ):
            return Levels(False, request_level, token_level)
        self._state[caller.id] = (request_level - requests, token_level - tokens, now)
        return Levels(True, request_level - requests, token_level - tokens)

    def adjust(self, caller: Caller, tokens: int) -> None:
        request_level, token_level, now = self._refilled(caller)
        self._state[caller.id] = (request_level, token_level - tokens, now)

    async def close(self) -> None:
        pass

    def _refilled(self, caller: Caller) -> tuple[float, float, float]:
        now = self._clock()
        request_rate, token_rate = caller.requests_per_minute or 0, caller.tokens_per_minute or 0
        requests, tokens, then = self._state.get(caller.id, (request_rate, token_rate, now))
        minutes = (now - then) / 60
        return (
            min(request_rate, requests + minutes * request_rate),
            min(token_rate, tokens + minutes * token_rate),
            now,
        )
