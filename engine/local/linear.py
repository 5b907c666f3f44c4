"""The fastest matrix product that this machine has for a given weight.

The packed forms use private operators of torch, so each is tried on its weight before it is trusted.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

log = logging.getLogger(__name__)

Product = Callable[[Tensor], Tensor]


def pack(weight: Tensor, bias: Tensor | None = None) -> Product:
    """A function equal to `linear(x, weight, bias)` up to rounding."""
    if weight.device.type == "cpu":
        sample = torch.linspace(-1, 1, 2 * weight.shape[1]).view(2, -1).to(weight.dtype)
        expected = functional.linear(sample, weight, bias).float()
        tolerance = max(1e-4, 4 * torch.finfo(weight.dtype).eps) * expected.norm()
        for form in (_half_weights, _onednn):
            try:
                product = form(weight, bias)
                if product and (product(sample) - expected).norm() <= tolerance:
                    return product
            except (AttributeError, RuntimeError, TypeError) as error:
                log.debug("%s is not available: %s", form.__name__, error)
    return lambda x: functional.linear(x, weight, bias)


def _half_weights(weight: Tensor, bias: Tensor | None) -> Product | None:
    """fbgemm computes in float32 from float16 weights, which halves the memory that a step reads.

    Weights saved in 16 bits survive that, except for the last bits of those very near zero. It is used only
    when the loss is less than float32's own rounding.
    """
    if weight.dtype != torch.float32 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    loss = torch.stack([(rows.half() - rows).norm() for rows in torch.split(weight, 256)]).norm()
    if not loss <= weight.norm() * 2**-24:
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> Product | None:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 8)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


class PackedLinear(torch.nn.Module):
    """Stands in for a `Linear` inside a transformers model."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._product = pack(linear.weight, linear.bias)
        self._width = linear.out_features

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x) if x.numel() else x.new_empty(*x.shape[:-1], self._width)
