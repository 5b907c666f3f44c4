"""Causal attention for a packed batch, over keys and values that are stored in blocks.

A batch's rows fall into groups, and each group attends in one call: every prefill chunk is a group, and
decoding rows of similar length share one. Tensors are [token, head, channel] unless a comment says otherwise.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from engine.local.blocks import BLOCK_TOKENS, blocks_for
from engine.local.sequence import Chunk

Slots = NDArray[np.int64]  # the cache row of each of a sequence's tokens

# A group of decoding rows reads about this many cached tokens at most.
_GROUP_TOKENS = 16384
# A decoding row may always be padded by this many tokens to join a group.
_FREE_PADDING = 64
# A prefill chunk attends in tiles of this many positions. Small tiles skip most of the masked triangle.
_TILE_CPU = 128
_TILE_GPU = 512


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
        """An uninitialized tensor for each layer. A token's row holds its key heads, then its value heads."""
        shape = (blocks * BLOCK_TOKENS, 2 * self.key_heads, self.head_size)
        return [torch.empty(shape, dtype=self.dtype, device=self.device) for _ in range(self.layers)]


class _Group(Protocol):
    def attend(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor: ...


class Batch:
    """One step's chunks, packed end to end. The indexes and masks that all layers share are built once."""

    def __init__(self, chunks: list[Chunk], cache: list[Tensor], shape: CacheShape) -> None:
        self._cache = cache
        self._wanted_counts = [chunk.wanted for chunk in chunks]
        self._groups: list[tuple[slice | Tensor, _Group]] = []  # each with its rows of the batch
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        new_slots = []
        decoding: dict[int, Slots] = {}  # by row
        for chunk in chunks:
            first_row = len(tokens)
            end_row = first_row + chunk.size
            slots = _slots(chunk)
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            wanted += range(end_row - chunk.wanted, end_row)
            new_slots.append(slots[chunk.start :])
            if chunk.size == 1:
                decoding[first_row] = slots
            else:
                self._groups.append((slice(first_row, end_row), _Prefill(chunk, slots, shape)))
        for rows in _group_by_length(decoding):
            group = _decoding_group([decoding[row] for row in rows], len(cache[0]), shape)
            self._groups.append((_index(np.array(rows), shape), group))

        self._new_slots = torch.from_numpy(np.concatenate(new_slots)).to(shape.device)
        self.tokens = torch.tensor(tokens, dtype=torch.long, device=shape.device)
        self.positions = torch.tensor(positions, dtype=torch.long, device=shape.device)
        self.wanted = torch.tensor(wanted, dtype=torch.long, device=shape.device)  # rows that need logits

    def attend(self, layer: int, queries: Tensor, keys_values: Tensor, scale: float) -> Tensor:
        """Store the new keys and values, and attend."""
        cache = self._cache[layer]
        cache.index_put_((self._new_slots,), keys_values)
        if len(self._groups) == 1:
            _, group = self._groups[0]
            return group.attend(queries, cache, scale)
        output = queries.new_empty(queries.shape)
        for rows, group in self._groups:
            output[rows] = group.attend(queries[rows], cache, scale)
        return output

    def split_logits(self, logits: Tensor) -> list[Iterable[Tensor]]:
        """The wanted rows' logits, in the form that `Runner.run` returns."""
        by_chunk = torch.split(logits.float().cpu(), self._wanted_counts)
        return [[rows] if len(rows) else [] for rows in by_chunk]


class _Prefill:
    """A chunk of one prompt. Query heads that share a key head are folded into extra positions."""

    def __init__(self, chunk: Chunk, slots: Slots, shape: CacheShape) -> None:
        self._slots = _index(slots, shape)
        self._start = chunk.start
        largest_tile = _TILE_CPU if shape.device.type == "cpu" else _TILE_GPU
        self._tile_size = min(chunk.size, largest_tile)
        # The mask of a full tile at the chunk's end. Every other tile's mask is its lower right corner.
        mask = torch.full((self._tile_size, chunk.end), -torch.inf, dtype=shape.dtype, device=shape.device)
        mask.triu_(chunk.end - self._tile_size + 1)
        self._mask = mask.repeat_interleave(shape.query_heads // shape.key_heads, dim=0)

    def attend(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor:
        keys, values = _read(cache, self._slots, sequences=1)
        _, key_heads, _, head_size = keys.shape
        outputs = []
        end = self._start
        for tile in torch.split(queries, self._tile_size):
            tile_size = tile.shape[0]
            end += tile_size
            by_key_head = torch.unflatten(tile, 1, (key_heads, -1)).transpose(0, 1)
            folded = by_key_head.reshape(1, key_heads, -1, head_size)
            mask = self._mask[-folded.shape[2] :, -end:]
            if not mask.is_cpu:
                mask = mask.clone()  # GPU kernels need the mask's memory to be aligned
            output = scaled_dot_product_attention(
                folded, keys[:, :, :end], values[:, :, :end], mask, scale=scale
            )
            outputs.append(torch.unflatten(output[0], 1, (tile_size, -1)).transpose(0, 1))
        return torch.cat(outputs).flatten(1, 2)


class _GatheredDecode:
    """One token each of several sequences, over a copy of their keys and values. It works on any device."""

    def __init__(self, slots: Slots, mask: Tensor, shape: CacheShape) -> None:
        self._slots = _index(slots.ravel(), shape)
        self._mask = None
        if mask.any():
            self._mask = mask.to(shape.dtype).to(shape.device)[:, None, None]

    def attend(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor:
        keys, values = _read(cache, self._slots, sequences=queries.shape[0])
        folded = torch.unflatten(queries, 1, (keys.shape[1], -1))
        return scaled_dot_product_attention(folded, keys, values, self._mask, scale=scale).flatten(1, 2)


class _InPlaceDecode:
    """One token each of several sequences, with no copy of the cache. It is for float32 on a CPU.

    The cache is viewed as a table with a row for each head of each token. A sparse matrix product then gives
    the attention scores, and an embedding bag gives the weighted sum of the values.
    """

    def __init__(self, slots: Slots, mask: Tensor, cache_tokens: int, shape: CacheShape) -> None:
        sequences, length = slots.shape
        self._length = length
        query_heads = shape.query_heads
        rows_per_token = 2 * shape.key_heads
        key_head_of_query = np.arange(query_heads) // (query_heads // shape.key_heads)
        # The table's row for each [sequence, query head, token].
        key_rows = torch.from_numpy((slots[:, None] * rows_per_token + key_head_of_query[:, None]).ravel())
        self._value_rows = key_rows + shape.key_heads
        self._offsets = torch.arange(sequences * query_heads + 1) * length
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse ")  # torch warns that this layout is in beta
            self._sparse_mask = torch.sparse_csr_tensor(
                self._offsets,
                key_rows,
                mask.repeat_interleave(query_heads, dim=0).ravel(),
                (sequences * query_heads, cache_tokens * rows_per_token),
                check_invariants=False,
            )

    def attend(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor:
        table = cache.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(self._sparse_mask, queries.flatten(0, 1), table.T, alpha=scale)
        weights = scores.values().view(-1, self._length).softmax(-1).view(-1)
        output = embedding_bag(
            self._value_rows,
            table,
            self._offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        return output.view(queries.shape)


def _decoding_group(members: list[Slots], cache_tokens: int, shape: CacheShape) -> _Group:
    """Pad each member's slots to the longest one's length, and mask the padding."""
    longest = max(len(member) for member in members)
    slots = np.empty((len(members), longest), dtype=np.int64)
    mask = np.zeros(slots.shape, dtype=np.float32)
    for row, member in enumerate(members):
        slots[row, : len(member)] = member
        # Pad with the sequence's own first slot. An unwritten slot may hold NaN, which a mask does not hide.
        slots[row, len(member) :] = member[0]
        mask[row, len(member) :] = -np.inf
    if shape.device.type == "cpu" and shape.dtype == torch.float32:
        return _InPlaceDecode(slots, torch.from_numpy(mask), cache_tokens, shape)
    return _GatheredDecode(slots, torch.from_numpy(mask), shape)


def _group_by_length(decoding: dict[int, Slots]) -> list[list[int]]:
    """Group the decoding rows so that padding each to its group's longest wastes little."""
    groups: list[list[int]] = []
    longest = 0  # in the last group
    for row in sorted(decoding, key=lambda row: len(decoding[row]), reverse=True):
        length = len(decoding[row])
        wasteful = longest - length > max(_FREE_PADDING, longest // 4)
        if not groups or wasteful or longest * len(groups[-1]) > _GROUP_TOKENS:
            groups.append([])
            longest = length
        groups[-1].append(row)
    return [sorted(group) for group in groups]


def _slots(chunk: Chunk) -> Slots:
    """The slots of the sequence's tokens, from its first one to the chunk's end."""
    blocks = np.array(chunk.sequence.blocks[: blocks_for(chunk.end)], dtype=np.int64)
    slots: Slots = (blocks[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()
    return slots[: chunk.end]


def _index(values: NDArray[np.int64], shape: CacheShape) -> slice | Tensor:
    """An index that selects `values`. Consecutive ones become a slice, which reads without copying."""
    if (np.diff(values) == 1).all():
        return slice(int(values[0]), int(values[-1]) + 1)
    return torch.from_numpy(values).to(shape.device)


def _read(cache: Tensor, slots: slice | Tensor, sequences: int) -> tuple[Tensor, ...]:
    """The keys and the values in those slots, each as [sequence, head, token, channel]."""
    rows = cache[slots] if isinstance(slots, slice) else cache.index_select(0, slots)
    return torch.unflatten(rows, 0, (sequences, -1)).transpose(1, 2).chunk(2, dim=1)
