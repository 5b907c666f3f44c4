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

SLICE_ROWS = 256  # a large weight is inspected in slices of this many rows, to keep the copies small
_USUAL_BATCH_ROWS = 8  # oneDNN chooses a weight's layout for this batch size


def pack(weight: Tensor, bias: Tensor | None = None) -> Product:
    """A function equal to `linear(x, weight, bias)` up to rounding."""
    if weight.device.type == "cpu":
        sample = torch.linspace(-1, 1, 2 * weight.shape[1]).view(2, -1).to(weight.dtype)
        expected = functional.linear(sample, weight, bias).float()
        tolerance = max(1e-4, 4 * torch.finfo(weight.dtype).eps) * expected.norm()
        for form in (_fbgemm_float16, _onednn):
            try:
                product = form(weight, bias)
                if product is not None and (product(sample) - expected).norm() <= tolerance:
                    return product
            except (AttributeError, RuntimeError, TypeError) as error:
                log.debug("%s is not available: %s", form.__name__, error)
    return lambda x: functional.linear(x, weight, bias)


def _fbgemm_float16(weight: Tensor, bias: Tensor | None) -> Product | None:
    """fbgemm computes in float32 from float16 weights, which halves the memory that a step reads.

    Weights that were saved in 16 bits fit float16, except for the last bits of those very near zero. This
    form is used only when that loss is less than float32's own rounding.
    """
    if weight.dtype != torch.float32 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    losses = [(rows.half() - rows).norm() for rows in torch.split(weight, SLICE_ROWS)]
    loss = torch.stack(losses).norm()
    if loss.isnan() or loss > weight.norm() * 2**-24:
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> Product | None:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_BATCH_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


class PackedLinear(torch.nn.Module):
    """Replaces a `Linear` inside a transformers model."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._product = pack(linear.weight, linear.bias)
        self._out_features = linear.out_features

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():  # the packed operators refuse an input with no rows
            return x.new_empty(*x.shape[:-1], self._out_features)
        return self._product(x)
