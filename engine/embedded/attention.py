"""Causal attention for a packed batch, over keys and values that live in blocks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.embedded.blocks import BLOCK_TOKENS, blocks_for
from engine.embedded.sequence import Chunk

_GROUP_TOKENS = 16384  # the most cached tokens that decoding rows gather at once


@dataclass(frozen=True, slots=True)
class CacheShape:
    layers: int
    heads: int  # of keys and values
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.head_size * self.dtype.itemsize

    def allocate(self, blocks: int) -> list[Tensor]:
        """For each layer, a row for each token: its key heads, then its value heads. Left untouched."""
        shape = (blocks * BLOCK_TOKENS, 2 * self.heads, self.head_size)
        return [torch.empty(shape, dtype=self.dtype, device=self.device) for _ in range(self.layers)]


@dataclass(frozen=True, slots=True)
class _Group:
    """Rows that share one attention call: a piece of one prompt, or one token each of many sequences."""

    rows: slice | Tensor
    slots: slice | Tensor  # a slice is read in place
    mask: Tensor | None = None
    decoding: int = 0  # how many sequences


class Batch:
    """One step's chunks, packed end to end. What the layers share is worked out once, here."""

    def __init__(self, chunks: list[Chunk], cache: list[Tensor]) -> None:
        self._cache = cache
        self._dtype, self._device = cache[0].dtype, cache[0].device
        self._groups: list[_Group] = []
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        written, decoding = [], []
        for chunk in chunks:
            row, slots = len(tokens), _slots(chunk)
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            wanted += range(len(tokens) - chunk.wanted, len(tokens))
            written.append(slots[chunk.start :])
            if chunk.size == 1:
                decoding.append((row, slots))
            else:
                self._groups.append(_Group(slice(row, len(tokens)), self._index(slots), self._causal(chunk)))
        self._groups += map(self._decoding_group, _by_length(decoding))
        self._written = torch.from_numpy(np.concatenate(written)).to(self._device)
        self.tokens, self.positions, self.wanted = (
            torch.tensor(values, dtype=torch.long, device=self._device)
            for values in (tokens, positions, wanted)
        )

    def attend(self, layer: int, queries: Tensor, keys_values: Tensor, scale: float | None) -> Tensor:
        """Store the new keys and values, and attend. Arguments and result are [token, head, channel]."""
        cache = self._cache[layer]
        cache.index_copy_(0, self._written, keys_values)
        if len(self._groups) == 1:
            return _attend(self._groups[0], queries, cache, scale)
        output = queries.new_empty(queries.shape)
        for group in self._groups:
            output[group.rows] = _attend(group, queries[group.rows], cache, scale)
        return output

    def _index(self, values: NDArray[np.int64]) -> slice | Tensor:
        if (np.diff(values) == 1).all():
            return slice(int(values[0]), int(values[-1]) + 1)
        return torch.from_numpy(values).to(self._device)

    def _causal(self, chunk: Chunk) -> Tensor | None:
        if not chunk.start:
            return None
        mask = torch.full((chunk.size, chunk.end), -torch.inf, dtype=self._dtype, device=self._device)
        return mask.triu_(chunk.start + 1)

    def _decoding_group(self, members: list[tuple[int, NDArray[np.int64]]]) -> _Group:
        lengths = np.array([len(slots) for _, slots in members])
        padded = np.empty((len(members), lengths.max()), dtype=np.int64)
        for line, (_, slots) in zip(padded, members, strict=True):
            line[: len(slots)] = slots
            line[len(slots) :] = slots[0]  # any other slot may hold NaN, which a mask does not hide
        mask = None
        if lengths.min() < lengths.max():
            hidden = np.where(np.arange(lengths.max()) < lengths[:, None], 0.0, -np.inf)
            mask = torch.from_numpy(hidden).to(self._dtype).to(self._device)[:, None, None]
        rows = self._index(np.array([row for row, _ in members]))
        return _Group(rows, self._index(padded.ravel()), mask, len(members))


def _slots(chunk: Chunk) -> NDArray[np.int64]:
    """Where in the cache each of the sequence's tokens lies, up to the chunk's end."""
    blocks = np.array(chunk.sequence.blocks[: blocks_for(chunk.end)], dtype=np.int64)
    slots: NDArray[np.int64] = (blocks[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()
    return slots[: chunk.end]


def _by_length(rows: list[tuple[int, NDArray[np.int64]]]) -> list[list[tuple[int, NDArray[np.int64]]]]:
    """Group decoding rows so that padding to a group's longest wastes little."""
    groups: list[list[tuple[int, NDArray[np.int64]]]] = []
    longest = 0
    for member in sorted(rows, key=lambda member: -len(member[1])):
        length = len(member[1])
        if (
            not groups
            or longest - length > max(64, longest // 4)
            or longest * len(groups[-1]) > _GROUP_TOKENS
        ):
            groups.append([])
            longest = length
        groups[-1].append(member)
    return [sorted(group, key=lambda member: member[0]) for group in groups]


def _attend(group: _Group, queries: Tensor, cache: Tensor, scale: float | None) -> Tensor:
    held = cache[group.slots] if isinstance(group.slots, slice) else cache.index_select(0, group.slots)
    keys, values = held.view(group.decoding or 1, -1, *cache.shape[1:]).transpose(1, 2).chunk(2, dim=1)
    if group.decoding:
        # The query heads that share a key head stand in for positions, so that it is read only once.
        folded = queries.reshape(group.decoding, keys.shape[1], -1, keys.shape[3])
        output = scaled_dot_product_attention(folded, keys, values, group.mask, scale=scale)
        return output.reshape(queries.shape)
    by_head = queries.transpose(0, 1)[None]
    output = scaled_dot_product_attention(
        by_head, keys, values, group.mask, is_causal=group.mask is None, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)
