"""Whole replies of one model, bounded in bytes. The least recently used goes first."""

from __future__ import annotations

from cachetools import LRUCache

ENTRY_OVERHEAD = 256  # bytes for an entry's key and its place in the table


def _size(reply: bytes) -> int:
    return len(reply) + ENTRY_OVERHEAD


class ReplyCache(LRUCache[bytes, bytes]):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes, _size)

    def put(self, key: bytes, reply: bytes) -> None:
        """Keep a reply, unless it is larger than the whole cache."""
        if _size(reply) <= self.maxsize:
            self[key] = reply
