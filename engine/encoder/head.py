"""From token states to one vector: pooling, and the Dense and Normalize modules that may follow."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from engine.encoder.layout import read_json
from engine.errors import StartupError


def pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    """`states` is (rows, tokens, width), padded on the right; `mask` is (rows, tokens)."""
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states)), mask.sum(1) - 1]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    weights = (mask * mask.cumsum(1) if mode == "weightedmean" else mask)[..., None].to(states.dtype)
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def activation_named(name: str) -> nn.Module:
    """Only torch's own classes: a model's files must not choose what gets imported."""
    found = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise StartupError(f"The activation {name!r} is not supported: it must be a class in torch.nn.")
    return found()


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class Dense(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = read_json(folder / "config.json")
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, "sentence_embedding"):
                raise StartupError(
                    f"The Dense module in {folder} is not supported: its {key} is {config[key]!r}."
                )
        inputs, outputs = config["in_features"], config["out_features"]
        self.linear = nn.Linear(inputs, outputs, bias=config.get("bias", True))
        self.activation_function = activation_named(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)
        if (folder / "model.safetensors").exists():
            self.load_state_dict(load_file(folder / "model.safetensors"))
        else:
            self.load_state_dict(torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True))

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)
