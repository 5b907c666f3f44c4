"""The connection to the Valkey or Redis server of --store-url, for stored responses and for rates.

If the redis package is missing, importing this module raises a StartupError that says how to install it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from engine.errors import StartupError, missing_extra

try:
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.exceptions import RedisError
except ImportError as error:
    raise missing_extra("--store-url needs redis, which", "redis") from error

MAX_CONNECTIONS = 16
# What a call raises when the server is out of reach, is too slow, or refuses.
FAILURES = (RedisError, OSError, asyncio.TimeoutError)

# A Lua script, called with its KEYS and its ARGV.
Script = Callable[[Sequence[str], Sequence[str | bytes | int]], Awaitable[Any]]


class RedisConnection:
    """A lazy pool. The store and the rates each have one, so neither starves the other."""

    def __init__(self, url: str, timeout: float) -> None:
        """`timeout` is the seconds for one call, including its wait for a connection."""
        if url.startswith("valkey"):
            url = "redis" + url.removeprefix("valkey")
        try:
            self._pool = BlockingConnectionPool.from_url(url, max_connections=MAX_CONNECTIONS)
        except ValueError:
            # The library's message is left out, because it may quote a password.
            raise StartupError("--store-url must look like redis://HOST:6379/0.") from None
        self._client = Redis(connection_pool=self._pool)
        self._timeout = timeout

    def script(self, source: str) -> Script:
        """A function that runs the Lua script on the server. It may raise any of FAILURES."""
        registered = self._client.register_script(source)

        async def run(keys: Sequence[str], arguments: Sequence[str | bytes | int]) -> Any:
            return await asyncio.wait_for(registered(keys=keys, args=arguments), self._timeout)

        return run

    async def close(self) -> None:
        with suppress(*FAILURES):
            await asyncio.wait_for(self._pool.disconnect(), self._timeout)
