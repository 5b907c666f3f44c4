"""Request and token rates, with OpenAI's headers.

A request's tokens are reserved before it runs and settled at its end. If they were only counted at the
end, a burst of any size would get in before the first of it had been charged.
"""

from __future__ import annotations

import math
from importlib.util import find_spec

from engine.errors import missing_extra
from openai_frontend.errors import RateLimited
from openai_frontend.operations.buckets import Buckets, LocalBuckets
from openai_frontend.operations.exchange import Exchange
from openai_frontend.settings import Settings

# What is reserved for a reply that only the context limits: about what one sequence writes in a minute.
# Reserving the whole context would let a key run only one or two ordinary requests at a time.
OPEN_ENDED_TOKENS = 4096
LONGEST_RETRY = 60  # seconds; a longer debt is mostly reservations, which come back early


def open_buckets(settings: Settings) -> Buckets:
    rated = any(key.requests_per_minute or key.tokens_per_minute for key in settings.keys)
    if not rated or not settings.store_url:
        return LocalBuckets()
    if find_spec("redis") is None:
        raise missing_extra("--store-url needs redis, which", "redis")
    from openai_frontend.operations.redis_buckets import RedisBuckets

    return RedisBuckets(settings.store_url)


class Rates:
    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets

    async def count(self, exchange: Exchange) -> None:
        """Count the request, once however often it looks a model up."""
        caller = exchange.caller
        if (caller.requests_per_minute or caller.tokens_per_minute) and not exchange.counted:
            await self._take(exchange, 1, 0)
            exchange.counted = True

    async def reserve(self, exchange: Exchange, tokens: int) -> None:
        if exchange.caller.tokens_per_minute:
            await self._take(exchange, 0, tokens)
            exchange.reserved_tokens += tokens

    def settle(self, exchange: Exchange) -> None:
        # Clients retry through an outage, and would come out of it deep in debt.
        let_down = exchange.outcome >= 500 and not exchange.completion_tokens
        used = 0 if let_down else exchange.prompt_tokens + exchange.completion_tokens
        owed = used - exchange.reserved_tokens
        if owed and exchange.caller.tokens_per_minute:
            self._buckets.adjust(exchange.caller, owed)

    async def close(self) -> None:
        await self._buckets.close()

    async def _take(self, exchange: Exchange, requests: int, tokens: int) -> None:
        caller, headers = exchange.caller, exchange.response_headers
        levels = await self._buckets.take(caller, requests, tokens)
        waits = []
        for kind, rate, level, consulted in (
            ("requests", caller.requests_per_minute, levels.requests, requests > 0),
            ("tokens", caller.tokens_per_minute, levels.tokens, True),
        ):
            if rate and consulted:
                headers[f"x-ratelimit-limit-{kind}"] = str(rate)
                headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, int(level)))
                headers[f"x-ratelimit-reset-{kind}"] = duration((rate - level) * 60 / rate)
                waits.append(((1 - level) * 60 / rate, kind, rate))
        if not levels.granted:
            wait, kind, rate = max(waits)
            seconds = min(LONGEST_RETRY, max(1, math.ceil(wait)))
            raise RateLimited(
                f"This key may use {rate} {kind} per minute. Please try again in {seconds}s.",
                headers={"retry-after": str(seconds)},
            )


def duration(seconds: float) -> str:
    """As OpenAI writes one: 20ms, 1.5s, 6m0s."""
    millis = round(seconds * 1000)
    if millis < 1000:
        return f"{millis}ms" if millis > 0 else "0s"
    minutes, millis = divmod(millis, 60_000)
    return f"{minutes}m{millis / 1000:g}s" if minutes else f"{millis / 1000:g}s"
