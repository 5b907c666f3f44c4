"""The batched path for Llama-shaped models: transformers' weights and RoPE, with few operators a layer."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, silu

from engine.local.attention import Batch, CacheShape
from engine.local.linear import pack
from engine.local.lora import Adapters
from engine.local.sequence import Chunk


class _Projection:
    """Linear layers that read the same input, as one product. It takes their weights from them."""

    def __init__(self, linears: list[Any], adapters: Adapters) -> None:
        weight = torch.cat([linear.weight for linear in linears]) if linears[1:] else linears[0].weight
        bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        self._product = pack(weight, bias)
        self._adapters = adapters
        self._adapted = []
        column = 0
        for linear in linears:
            if updates := adapters.updates.get(linear):
                self._adapted.append((updates, slice(column, column + linear.out_features)))
            column += linear.out_features
            linear.weight = None

    def __call__(self, x: Tensor) -> Tensor:
        output = self._product(x)
        if self._adapters.active:
            for updates, columns in self._adapted:
                self._adapters.apply(updates, x, output[:, columns])
        return output


class _Norm:
    """RMS norm in float32, as x * weight * sqrt(n) / hypot(|x|, sqrt(n * epsilon)): half the operators."""

    def __init__(self, norm: Any) -> None:
        width = len(norm.weight)
        self._weight = norm.weight.float() * math.sqrt(width)
        self._floor = self._weight.new_tensor(math.sqrt(width * norm.variance_epsilon))

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, 2, -1, True, dtype=torch.float32).hypot_(self._floor)
        normed: Tensor = (x * self._weight).div_(length)
        return normed if x.dtype is torch.float32 else normed.to(x.dtype)


class _Layer:
    def __init__(self, index: int, layer: Any, shape: CacheShape, adapters: Adapters) -> None:
        attention = layer.self_attn
        self._index = index
        self._heads, self._key_heads, self._size = shape.query_heads, shape.key_heads, shape.head_size
        self._scale = attention.scaling
        self._rotates = getattr(attention, "use_rope", True)
        self._residual_scale = getattr(layer, "residual_multiplier", 1)
        self._attention_norm = _Norm(layer.input_layernorm)
        self._mlp_norm = _Norm(layer.post_attention_layernorm)
        self._head_norms = [
            _Norm(getattr(attention, n)) for n in ("q_norm", "k_norm") if hasattr(attention, n)
        ]
        self._qkv = _Projection([attention.q_proj, attention.k_proj, attention.v_proj], adapters)
        self._out = _Projection([attention.o_proj], adapters)
        if hasattr(layer, "shared_mlp"):
            gate_up, down = [layer.shared_mlp.input_linear], layer.shared_mlp.output_linear
        else:
            gate_up, down = [layer.mlp.gate_proj, layer.mlp.up_proj], layer.mlp.down_proj
        self._gate_up = _Projection(gate_up, adapters)
        self._down = _Projection([down], adapters)

    def attend(self, hidden: Tensor, batch: Batch, rotation: tuple[Tensor, Tensor] | None) -> Tensor:
        heads, rotated = self._heads, self._heads + self._key_heads
        qkv = self._qkv(self._attention_norm(hidden)).view(hidden.shape[0], -1, self._size)
        if self._head_norms:
            qkv[:, :heads] = self._head_norms[0](qkv[:, :heads])
            qkv[:, heads:rotated] = self._head_norms[1](qkv[:, heads:rotated])
        if rotation and self._rotates:
            queries_keys = qkv[:, :rotated]
            swapped = queries_keys.roll(self._size // 2, -1)
            queries_keys.mul_(rotation[0]).addcmul_(swapped, rotation[1])
        return batch.attend(self._index, qkv[:, :heads], qkv[:, heads:], self._scale).flatten(1)

    def finish(self, hidden: Tensor, attended: Tensor) -> None:
        """Add the attention's and the MLP's results to `hidden`."""
        hidden.add_(self._out(attended), alpha=self._residual_scale)
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, dim=1)
        hidden.add_(self._down(silu(gate).mul_(up)), alpha=self._residual_scale)


class FusedRunner:
    batched = True
    splits_prompts = True

    def __init__(self, model: Any, shape: CacheShape, adapters: Adapters) -> None:
        """Takes the model's weights, layer by layer, and leaves it unusable."""
        body, config = model.model, model.config
        self._shape, self._adapters = shape, adapters
        self._cache: list[Tensor] = []
        self._layers = [_Layer(i, layer, shape, adapters) for i, layer in enumerate(body.layers)]
        self._rotary = body.rotary_emb
        self._norm = _Norm(body.norm)
        self._head = _Projection([model.lm_head], adapters)
        self._embeddings = _narrowed(body.embed_tokens.weight)
        body.embed_tokens.weight = None
        self._embedding_scale = getattr(body, "embedding_multiplier", None)
        self._logits_divisor = config.logits_scaling if self._embedding_scale is not None else None

    def reserve(self, blocks: int) -> None:
        self._cache = self._shape.allocate(blocks)

    def run(self, chunks: list[Chunk]) -> list[Iterable[Tensor]]:
        batch = Batch(chunks, self._cache, self._shape)
        self._adapters.select(chunks)
        hidden = embedding(batch.tokens, self._embeddings).to(self._shape.dtype)
        if self._embedding_scale is not None:
            hidden *= self._embedding_scale
        rotation = self._rotation(hidden, batch.positions)
        *layers, last = self._layers
        for layer in layers:
            layer.finish(hidden, layer.attend(hidden, batch, rotation))
        attended = last.attend(hidden, batch, rotation)
        if not len(batch.wanted):
            return [[] for _ in chunks]
        # Nothing reads the last layer's other rows.
        hidden = hidden[batch.wanted]
        self._adapters.select(chunks, wanted_only=True)
        last.finish(hidden, attended[batch.wanted])
        logits = self._head(self._norm(hidden))
        if self._logits_divisor is not None:
            logits /= self._logits_divisor
        return batch.by_chunk(logits)

    def _rotation(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        """Cosines, and sines with the sign that each half of a head takes when the halves are swapped."""
        if self._rotary is None:
            return None
        cos, sin = self._rotary(hidden, positions[None])
        first, second = sin[0].chunk(2, dim=-1)
        return cos[0][:, None], torch.cat((-first, second), dim=-1)[:, None]


def _narrowed(weight: Tensor) -> Tensor:
    """The weight in bfloat16, if that loses nothing."""
    narrow = weight.bfloat16()
    same = all(
        torch.equal(a.to(b.dtype), b)
        for a, b in zip(torch.split(narrow, 256), torch.split(weight, 256), strict=True)
    )
    return narrow if same else weight
