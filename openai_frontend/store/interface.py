"""What every store of responses promises.

A record holds only its own turn and names its parent, so a conversation is a chain, and its branches a tree.
Expiry and eviction remove only leaves: an expired record can no longer be asked for, but stays until nothing
continues it. So only deletion breaks a stored chain, and `history` then says so.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from openai_frontend.errors import InvalidRequest

SWEEP_BATCH = 200  # records removed in one go, so that writes get their turn


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    owner: str  # nobody else can tell that the record exists
    parent: str | None
    response: bytes
    items: bytes  # this turn's input and output

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


@dataclass(frozen=True, slots=True)
class Bounds:
    seconds: float
    size: int
    clock: Callable[[], float] = time.time


class BrokenChain(Exception):
    """A record exists, but one that it continues does not."""


def too_large(bounds: Bounds) -> InvalidRequest:
    message = (
        f"This conversation is larger than its share of the server's store, which holds {bounds.size} bytes."
    )
    return InvalidRequest(message, "store", code="limit_exceeded")


class Store(Protocol):
    """Any call raises `Unavailable` if the store is out of reach or too far behind."""

    async def put(self, record: Record) -> None:
        """Once this returns, the record outlives the process.

        The oldest leaves of whoever holds the most make room for it, so nobody can push out a smaller owner.
        This raises `too_large` if that leaves only its own chain to remove, and removes nothing if that chain
        would not fit in an empty store.
        """

    async def get(self, owner: str, record_id: str) -> Record | None: ...

    async def history(self, owner: str, record_id: str) -> list[bytes] | None:
        """The items of the record's whole chain, oldest first. Raises `BrokenChain` sooner than give part."""

    async def delete(self, owner: str, record_id: str) -> bool:
        """Erase a record, even one that others continue or that has expired. False if there is none."""

    async def sweep(self) -> bool:
        """Remove a batch of expired leaves. True if there may be more."""

    async def close(self) -> None: ...
