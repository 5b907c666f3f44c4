"""The ids of pieces of earlier prompts, within a bound in bytes. The least recently used go first."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence

Key = tuple[str | None, str, tuple[int, ...]]  # salt, text, quoted offsets

_ENTRY_BYTES = 200  # the key's tuple and the dictionary's own record
_OFFSET_BYTES = 40


class IdCache:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Key, Sequence[int]] = OrderedDict()
        self._lock = threading.Lock()
        self.bytes = 0

    def get(self, key: Key) -> Sequence[int] | None:
        with self._lock:
            ids = self._entries.get(key)
            if ids is not None:
                self._entries.move_to_end(key)
            return ids

    def put(self, key: Key, ids: Sequence[int]) -> None:
        size = _size(key, ids)
        if size > self._limit:
            return
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = ids
            self.bytes += size
            while self.bytes > self._limit:
                self.bytes -= _size(*self._entries.popitem(last=False))


def _size(key: Key, ids: Sequence[int]) -> int:
    salt, text, quoted = key
    # A string that is not ASCII takes up to four bytes a character, and keeps the UTF-8 copy that Rust read.
    text_bytes = len(text) * (1 if text.isascii() else 8) + 4 * len(salt or "") + 160
    return _ENTRY_BYTES + text_bytes + _OFFSET_BYTES * len(quoted) + sys.getsizeof(ids)
