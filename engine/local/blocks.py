"""Who holds which block of the KV cache, and which blocks hold a prefix worth reusing. No tensors here."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from hashlib import sha256

from engine.local.sequence import Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Blocks:
    """A block is untouched, empty, held by sequences, or idle: full, and kept until its room is needed."""

    def __init__(self, count: int, *, share: bool) -> None:
        self._count = count
        self._share = share
        self._untouched = 0  # the first block that has never been used
        self._empty: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def capacity_tokens(self) -> int:
        return self._count * BLOCK_TOKENS

    @property
    def used_tokens(self) -> int:
        return len(self._holders) * BLOCK_TOKENS

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Give a new sequence its cached prefix and room for its other tokens, if `spare` blocks remain."""
        found = self._prefix(sequence)
        needed = blocks_for(len(sequence.tokens)) - sum(block in self._holders for block in found)
        if needed + spare > self._count - len(self._holders):
            return False
        for block in found:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        sequence.blocks = found
        sequence.block_keys = [self._keys[block] for block in found]
        sequence.computed = len(found) * BLOCK_TOKENS
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Make room for all of a sequence's tokens, if there is any."""
        while len(sequence.blocks) * BLOCK_TOKENS < len(sequence.tokens):
            if len(self._holders) == self._count:
                return False
            block = self._take()
            self._holders[block] = 1
            sequence.blocks.append(block)
        return True

    def offer(self, sequence: Sequence) -> None:
        """Let later requests find the blocks that this sequence has filled."""
        keys = sequence.block_keys
        while self._share and len(keys) < sequence.computed // BLOCK_TOKENS:
            block, key = sequence.blocks[len(keys)], _next_key(sequence, keys)
            keys.append(key)
            if key not in self._by_key:
                self._by_key[key] = block
                self._keys[block] = key

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix is evicted from its end
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        sequence.blocks, sequence.block_keys = [], []
        sequence.computed = 0
        sequence.model_cache = None

    def _prefix(self, sequence: Sequence) -> list[int]:
        found: list[int] = []
        keys: list[bytes] = []
        if self._share and not sequence.scoring:
            for _ in range((len(sequence.tokens) - 1) // BLOCK_TOKENS):  # the last token yields the logits
                keys.append(_next_key(sequence, keys))
                if keys[-1] not in self._by_key:
                    break
                found.append(self._by_key[keys[-1]])
        return found

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._untouched < self._count:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block


def _next_key(sequence: Sequence, keys: list[bytes]) -> bytes:
    """A digest of the salt, the adapter and every token up to the end of the block after `keys`."""
    request, start = sequence.request, len(keys) * BLOCK_TOKENS
    before = keys[-1] if keys else sha256(ascii((request.cache_salt, request.adapter)).encode()).digest()
    return sha256(before + array("q", sequence.tokens[start : start + BLOCK_TOKENS]).tobytes()).digest()
