"""Whole replies of one model, bounded in bytes. The least recently used goes first."""

from __future__ import annotations

from collections import OrderedDict

ENTRY_OVERHEAD = 256  # bytes for an entry's key and its place in the table


class ReplyCache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()

    def get(self, key: bytes) -> bytes | None:
        reply = self._entries.get(key)
        if reply is not None:
            self._entries.move_to_end(key)
        return reply

    def put(self, key: bytes, reply: bytes) -> None:
        size = len(reply) + ENTRY_OVERHEAD
        if size > self.max_bytes or key in self._entries:
            return
        self._entries[key] = reply
        self.used_bytes += size
        while self.used_bytes > self.max_bytes:
            self.used_bytes -= len(self._entries.popitem(last=False)[1]) + ENTRY_OVERHEAD
