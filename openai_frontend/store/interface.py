"""What every store of responses promises.

A record holds only its own turn and names its parent, so a conversation is a chain, and its branches a tree.
A leaf is a record that no other continues. Expiry and eviction remove only leaves: an expired record can no
longer be asked for, but stays until it is a leaf. So only deletion breaks a chain, and `history` says so.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from openai_frontend.errors import InvalidRequest

SWEEP_BATCH = 200  # the most records that one sweep removes, so that writes do not wait long behind it


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    owner: str  # the caller's id; to any other caller, the record does not exist
    parent: str | None  # the id of the record that this one continues
    response: bytes  # the response object, as JSON
    items: bytes  # this turn's input and output items, as JSON

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


@dataclass(frozen=True, slots=True)
class Bounds:
    seconds: float  # how long a record can be asked for
    size: int  # the bytes that the whole store may hold
    clock: Callable[[], float] = time.time


class BrokenChain(Exception):
    """A record exists, but one of its ancestors has been deleted."""


def too_large(bounds: Bounds) -> InvalidRequest:
    message = (
        f"This conversation is larger than its share of the server's store, which holds {bounds.size} bytes."
    )
    return InvalidRequest(message, "store", code="limit_exceeded")


class Store(Protocol):
    """Any call raises `Unavailable` if the store is out of reach or too far behind."""

    async def put(self, record: Record) -> None:
        """Store a record. Once this returns, the record outlives the process.

        A full store evicts the oldest leaves of the owner who holds the most bytes, so nobody can push out a
        smaller owner. If only the record's own chain is left to evict, this raises `too_large`. If that chain
        would not fit even in an empty store, this raises before it evicts anything.
        """

    async def get(self, owner: str, record_id: str) -> Record | None: ...

    async def history(self, owner: str, record_id: str) -> list[bytes] | None:
        """The items of each turn in the record's chain, oldest first. None if there is no such record.

        Raises `BrokenChain` if a turn is missing.
        """

    async def delete(self, owner: str, record_id: str) -> bool:
        """Erase a record, even one that others continue or that has expired. False if there is none."""

    async def sweep(self) -> bool:
        """Remove a batch of expired leaves. True if there may be more."""

    async def close(self) -> None: ...
