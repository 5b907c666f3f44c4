"""Causal attention for a packed batch, over keys and values that live in blocks.

A batch's rows fall into groups, each with one way to attend. Tensors are [token, head, channel].
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from engine.local.blocks import BLOCK_TOKENS, blocks_for
from engine.local.sequence import Chunk

Slots = NDArray[np.int64]  # where in the cache each of a sequence's tokens lies

_GROUP_TOKENS = 16384  # about the most cached tokens that several decoding rows read in one call
_TILE_CPU, _TILE_GPU = 128, 512  # prompt positions in one call; a small tile skips most of what is masked


@dataclass(frozen=True, slots=True)
class CacheShape:
    layers: int
    query_heads: int
    key_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.key_heads * self.head_size * self.dtype.itemsize

    def allocate(self, blocks: int) -> list[Tensor]:
        """For each layer, a row for each token: its key heads, then its value heads. Left untouched."""
        shape = (blocks * BLOCK_TOKENS, 2 * self.key_heads, self.head_size)
        return [torch.empty(shape, dtype=self.dtype, device=self.device) for _ in range(self.layers)]


class Batch:
    """One step's chunks, packed end to end. What the layers share is worked out once, here."""

    def __init__(self, chunks: list[Chunk], cache: list[Tensor], shape: CacheShape) -> None:
        self._cache = cache
        self._counts = [chunk.wanted for chunk in chunks]
        self._groups: list[tuple[slice | Tensor, _Prompt | _Gathered | _InPlace]] = []
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        written, decoding = [], {}
        for chunk in chunks:
            row, slots = len(tokens), _slots(chunk)
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            wanted += range(len(tokens) - chunk.wanted, len(tokens))
            written.append(slots[chunk.start :])
            if chunk.size == 1:
                decoding[row] = slots
            else:
                self._groups.append((slice(row, len(tokens)), _Prompt(chunk, slots, shape)))
        for rows in _by_length(decoding):
            group = _decoding_group([decoding[row] for row in rows], len(cache[0]), shape)
            self._groups.append((_index(np.array(rows), shape), group))
        self._written = torch.from_numpy(np.concatenate(written)).to(shape.device)
        self.tokens, self.positions, self.wanted = (
            torch.tensor(values, dtype=torch.long, device=shape.device)
            for values in (tokens, positions, wanted)
        )

    def attend(self, layer: int, queries: Tensor, keys_values: Tensor, scale: float) -> Tensor:
        """Store the new keys and values, and attend."""
        cache = self._cache[layer]
        cache.index_put_((self._written,), keys_values)
        if len(self._groups) == 1:
            return self._groups[0][1].attend(queries, cache, scale)
        output = queries.new_empty(queries.shape)
        for rows, group in self._groups:
            output[rows] = group.attend(queries[rows], cache, scale)
        return output

    def by_chunk(self, logits: Tensor) -> list[Iterable[Tensor]]:
        """The wanted rows' logits, as a runner returns them."""
        return [[rows] if len(rows) else [] for rows in torch.split(logits.float().cpu(), self._counts)]


class _Prompt:
    """A piece of one prompt. Query heads that share a key head go in as extra positions."""

    def __init__(self, chunk: Chunk, slots: Slots, shape: CacheShape) -> None:
        self._slots, self._start = _index(slots, shape), chunk.start
        self._tile = tile = min(chunk.size, _TILE_CPU if shape.device.type == "cpu" else _TILE_GPU)
        # The mask of the last full tile. Any other tile's is its lower right corner.
        mask = torch.full((tile, chunk.end), -torch.inf, dtype=shape.dtype, device=shape.device)
        mask.triu_(chunk.end - tile + 1)
        self._mask = mask.repeat_interleave(shape.query_heads // shape.key_heads, dim=0)

    def attend(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor:
        keys, values = _read(cache, self._slots, sequences=1)
        heads, size = keys.shape[1], keys.shape[3]
        outputs, end = [], self._start
        for tile in torch.split(queries, self._tile):
            end += tile.shape[0]
            folded = torch.unflatten(tile, 1, (heads, -1)).transpose(0, 1).reshape(1, heads, -1, size)
            mask = self._mask[-folded.shape[2] :, -end:]
            if not mask.is_cpu:
                mask = mask.clone()  # GPU kernels need it aligned
            output = scaled_dot_product_attention(
                folded, keys[:, :, :end], values[:, :, :end], mask, scale=scale
            )
            outputs.append(torch.unflatten(output[0], 1, (tile.shape[0], -1)).transpose(0, 1))
        return torch.cat(outputs).flatten(1, 2)


class _Gathered:
    """One token each of several sequences, over a copy of their keys and values. Works on any device."""

    def __init__(self, slots: Slots, mask: Tensor, shape: CacheShape) -> None:
        self._slots = _index(slots.ravel(), shape)
        self._mask = mask.to(shape.dtype).to(shape.device)[:, None, None] if mask.any() else None

    def attend(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor:
        keys, values = _read(cache, self._slots, sequences=queries.shape[0])
        folded = torch.unflatten(queries, 1, (keys.shape[1], -1))
        return scaled_dot_product_attention(folded, keys, values, self._mask, scale=scale).flatten(1, 2)


class _InPlace:
    """The same with no copy, for float32 on a CPU.

    Seen as a table with a row for each head of each token, the cache gives its scores by a sampled matrix
    product, and its weighted sum of values by an embedding bag.
    """

    def __init__(self, slots: Slots, mask: Tensor, cache_tokens: int, shape: CacheShape) -> None:
        sequences, self._length = slots.shape
        heads, stride = shape.query_heads, 2 * shape.key_heads
        key_head = np.arange(heads) // (heads // shape.key_heads)
        key_rows = torch.from_numpy((slots[:, None] * stride + key_head[:, None]).ravel())
        self._value_rows = key_rows + shape.key_heads
        self._offsets = torch.arange(sequences * heads + 1) * self._length
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse ")  # that the layout is in beta
            self._pattern = torch.sparse_csr_tensor(
                self._offsets,
                key_rows,
                mask.repeat_interleave(heads, dim=0).ravel(),
                (sequences * heads, cache_tokens * stride),
                check_invariants=False,
            )

    def attend(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor:
        table = cache.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(self._pattern, queries.flatten(0, 1), table.T, alpha=scale)
        weights = scores.values().view(-1, self._length).softmax(-1).view(-1)
        return embedding_bag(
            self._value_rows,
            table,
            self._offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        ).view(queries.shape)


def _decoding_group(members: list[Slots], cache_tokens: int, shape: CacheShape) -> _Gathered | _InPlace:
    slots = np.empty((len(members), max(map(len, members))), dtype=np.int64)
    mask = np.zeros(slots.shape, dtype=np.float32)
    for row, own in enumerate(members):
        slots[row, : len(own)] = own
        slots[row, len(own) :] = own[0]  # any other slot may hold NaN, which a mask does not hide
        mask[row, len(own) :] = -np.inf
    if shape.device.type == "cpu" and shape.dtype == torch.float32:
        return _InPlace(slots, torch.from_numpy(mask), cache_tokens, shape)
    return _Gathered(slots, torch.from_numpy(mask), shape)


def _by_length(decoding: dict[int, Slots]) -> list[list[int]]:
    """Group decoding rows so that padding to a group's longest wastes little."""
    groups: list[list[int]] = []
    longest = 0
    for row in sorted(decoding, key=lambda row: -len(decoding[row])):
        padding = longest - len(decoding[row])
        if not groups or padding > max(64, longest // 4) or longest * len(groups[-1]) > _GROUP_TOKENS:
            groups.append([])
            longest = len(decoding[row])
        groups[-1].append(row)
    return [sorted(group) for group in groups]


def _slots(chunk: Chunk) -> Slots:
    blocks = np.array(chunk.sequence.blocks[: blocks_for(chunk.end)], dtype=np.int64)
    slots: Slots = (blocks[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()
    return slots[: chunk.end]


def _index(values: NDArray[np.int64], shape: CacheShape) -> slice | Tensor:
    """A slice where there is one, since reading by it copies nothing."""
    if (np.diff(values) == 1).all():
        return slice(int(values[0]), int(values[-1]) + 1)
    return torch.from_numpy(values).to(shape.device)


def _read(cache: Tensor, slots: slice | Tensor, sequences: int) -> tuple[Tensor, ...]:
    """Keys and values, as [sequence, head, token, channel]."""
    held = cache[slots] if isinstance(slots, slice) else cache.index_select(0, slots)
    return torch.unflatten(held, 0, (sequences, -1)).transpose(1, 2).chunk(2, dim=1)
