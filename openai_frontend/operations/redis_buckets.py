"""Buckets in Valkey or Redis, which replicas share.

While that server is out of reach, each replica applies the rates by itself: requests are neither failed
nor let through without limit.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from openai_frontend.errors import StartupError
from openai_frontend.operations.buckets import Levels, LocalBuckets
from openai_frontend.operations.exchange import Caller

logger = logging.getLogger(__name__)

PREFIX = "openai-frontend:rates:v1:"
TIMEOUT = 1.0  # seconds for one call, with its wait for a connection
RETRY_SECONDS = 5.0
CONNECTIONS = 16

# LocalBuckets' rule, on the server's clock, since replicas' clocks differ. An entry expires when it would
# be full again. Levels go back as text, because Lua's numbers would be cut to integers.
SCRIPT = """
local request_rate, token_rate = tonumber(ARGV[1]), tonumber(ARGV[2])
local want_requests, want_tokens, owed = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local state = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'at')
local minutes = math.max(0, now - (state[3] or now)) / 60
local requests = math.min(request_rate, (state[1] or request_rate) + minutes * request_rate)
local tokens = math.min(token_rate, (state[2] or token_rate) + minutes * token_rate)
tokens = math.min(token_rate, tokens - owed)
local granted = 1
if (want_requests > 0 and request_rate > 0 and requests < 1) or (token_rate > 0 and tokens < 1) then
  granted = 0
else
  if request_rate > 0 then requests = requests - want_requests end
  if token_rate > 0 then tokens = tokens - want_tokens end
end
redis.call('HSET', KEYS[1], 'requests', requests, 'tokens', tokens, 'at', now)
redis.call('EXPIRE', KEYS[1], math.ceil(61 + 60 * math.max(0, -tokens) / math.max(1, token_rate)))
return {granted, tostring(requests), tostring(tokens)}
"""


def connection_pool(url: str) -> BlockingConnectionPool:
    """Connections to the server of --store-url, made as they are needed."""
    url = "redis" + url.removeprefix("valkey") if url.startswith("valkey") else url
    try:
        return BlockingConnectionPool.from_url(url, max_connections=CONNECTIONS)
    except ValueError:  # Its text may quote a password.
        raise StartupError("--store-url must look like redis://HOST:6379/0.") from None


class RedisBuckets:
    def __init__(self, url: str, retry_seconds: float = RETRY_SECONDS) -> None:
        self._pool = connection_pool(url)
        self._script = Redis(connection_pool=self._pool).register_script(SCRIPT)
        self._local = LocalBuckets()
        self._retry_seconds = retry_seconds
        self._retry_at: float | None = None  # None while the server answers
        self._owed: dict[Caller, int] = {}  # adjustments not yet sent: one sum for each key
        self._sender: asyncio.Task[None] | None = None

    async def take(self, caller: Caller, requests: int, tokens: int) -> Levels:
        owed = self._owed.pop(caller, 0)
        if levels := await self._take_shared(caller, requests, tokens, owed):
            return levels
        self._local.adjust(caller, owed)
        return await self._local.take(caller, requests, tokens)

    def adjust(self, caller: Caller, tokens: int) -> None:
        self._owed[caller] = self._owed.get(caller, 0) + tokens
        if self._sender is None or self._sender.done():
            self._sender = asyncio.get_running_loop().create_task(self._send_owed())

    async def close(self) -> None:
        if self._sender:
            await self._sender
        with suppress(RedisError, OSError, asyncio.TimeoutError):
            await asyncio.wait_for(self._pool.disconnect(), TIMEOUT)

    async def _send_owed(self) -> None:
        while self._owed:
            await self.take(next(iter(self._owed)), 0, 0)

    async def _take_shared(self, caller: Caller, requests: int, tokens: int, owed: int) -> Levels | None:
        if self._retry_at is not None:
            if time.monotonic() < self._retry_at:
                return None
            self._retry_at = time.monotonic() + self._retry_seconds  # so that only this call waits
        rates = (caller.requests_per_minute or 0, caller.tokens_per_minute or 0)
        call = self._script(keys=[PREFIX + caller.id], args=[*rates, requests, tokens, owed])
        try:
            granted, request_level, token_level = await asyncio.wait_for(call, TIMEOUT)
        except (RedisError, OSError, asyncio.TimeoutError) as error:
            if self._retry_at is None:
                logger.warning(
                    "The store of --store-url failed (%s). Rates count for each replica until it is back.",
                    type(error).__name__,
                )
            self._retry_at = time.monotonic() + self._retry_seconds
            return None
        if self._retry_at is not None:
            self._retry_at = None
            logger.info("The store of --store-url is back, and rates are shared again.")
        return Levels(bool(granted), float(request_level), float(token_level))
