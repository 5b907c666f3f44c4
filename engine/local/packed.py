"""The batched path for other full-attention models: transformers' forward pass, with our attention in it."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine.local.attention import Batch, CacheShape
from engine.local.linear import PackedLinear
from engine.local.lora import Adapters
from engine.local.sequence import Chunk

_ATTENTION = "embedded_engine"


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float,
    **_: object,
) -> tuple[Tensor, None]:
    keys_values = torch.cat((keys[0], values[0])).transpose(0, 1)
    output = module.current_step.batch.attend(
        module.layer_idx, queries[0].transpose(0, 1), keys_values, scaling
    )
    return output.contiguous()[None], None


class PackedRunner:
    batched = True
    splits_prompts = True

    def __init__(self, model: Any, shape: CacheShape, adapters: Adapters) -> None:
        AttentionInterface.register(_ATTENTION, _attention)
        model.config._attn_implementation = _ATTENTION
        self._model, self._shape, self._adapters = model, shape, adapters
        self._cache: list[Tensor] = []
        self._step = SimpleNamespace(batch=None)  # not every model passes extra arguments to its attention
        for module in model.modules():
            if hasattr(module, "layer_idx"):
                module.current_step = self._step
        for parent in [module for module in model.modules() if type(module) is not torch.nn.Linear]:
            for name, child in parent.named_children():
                if type(child) is torch.nn.Linear:
                    setattr(parent, name, packed := PackedLinear(child))
                    if child in adapters.updates:
                        adapters.updates[packed] = adapters.updates.pop(child)
        adapters.hook()

    def reserve(self, blocks: int) -> None:
        self._cache = self._shape.allocate(blocks)

    def run(self, chunks: list[Chunk]) -> list[Iterable[Tensor]]:
        batch = self._step.batch = Batch(chunks, self._cache, self._shape)
        self._adapters.select(chunks)
        logits = self._model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            logits_to_keep=batch.wanted,
        ).logits[0]
        return batch.by_chunk(logits)
