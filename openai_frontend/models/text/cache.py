"""The token ids of pieces of earlier prompts, bounded in bytes. The least recently used go first."""

import sys
import threading
from collections.abc import Sequence

from cachetools import LRUCache

Key = tuple[str | None, str, tuple[int, ...]]  # salt, text, escaped offsets
_Entry = tuple[Sequence[int], int]  # ids, and the bytes of the whole entry: cachetools sizes only values

_ENTRY_BYTES = 500  # the tuples, the strings' headers and the cache's own records
_OFFSET_BYTES = 40


class IdCache:
    """Safe to share between threads."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Key, _Entry] = LRUCache(max_bytes, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()

    @property
    def bytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: Key) -> Sequence[int] | None:
        with self._lock:
            entry = self._entries.get(key)
        if entry is None:
            return None
        return entry[0]

    def put(self, key: Key, ids: Sequence[int]) -> None:
        """Keep the ids, unless they are larger than the whole cache."""
        size = _size(key, ids)
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = (ids, size)


def _size(key: Key, ids: Sequence[int]) -> int:
    salt, text, escaped = key
    text_bytes = len(text)
    if not text.isascii():
        # Such a string takes up to four bytes a character, and also keeps the UTF-8 copy that Rust read.
        text_bytes *= 8
    salt_bytes = 4 * len(salt or "")
    return _ENTRY_BYTES + text_bytes + salt_bytes + _OFFSET_BYTES * len(escaped) + sys.getsizeof(ids)
