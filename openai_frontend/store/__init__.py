"""Stored responses: in SQLite, or in Valkey or Redis where replicas share them."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from openai_frontend.errors import Unavailable
from openai_frontend.settings import Settings
from openai_frontend.store.interface import Bounds, BrokenChain, Record, Store
from openai_frontend.store.sqlite import SqliteStore

__all__ = ["BrokenChain", "Record", "Store", "open_store"]

SWEEP_SECONDS = 60.0


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store | None]:
    """The store that the settings ask for, or None if it is off. Expired records are removed meanwhile."""
    if settings.disable_store:
        yield None
        return
    store = await _connect(settings)
    sweeper = asyncio.create_task(_keep_swept(store, min(SWEEP_SECONDS, settings.store_ttl)))
    try:
        yield store
    finally:
        sweeper.cancel()
        await asyncio.wait([sweeper])
        await store.close()


def default_path() -> Path:
    data = os.environ.get("XDG_DATA_HOME", "")
    if not os.path.isabs(data):  # The XDG specification says to ignore a relative path.
        data = os.path.expanduser("~/.local/share")
    return Path(data, "openai-frontend", "responses.db")


async def _connect(settings: Settings) -> Store:
    bounds = Bounds(settings.store_ttl, settings.store_max_bytes)
    if not settings.store_url:
        return await SqliteStore.open(Path(settings.store_path or default_path()), bounds)
    from openai_frontend.store.redis import RedisStore

    return RedisStore(settings.store_url, bounds)


async def _keep_swept(store: Store, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        with suppress(Unavailable):  # The store has logged the reason, and the next round tries again.
            while await store.sweep():
                pass
