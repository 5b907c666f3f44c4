"""LoRA adapters: reading PEFT's folders, and adding each adapter's update to its own rows of a batch."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from engine.errors import StartupError
from engine.local.sequence import Chunk

Updates = dict[str, tuple[Tensor, Tensor]]  # adapter -> (down, up): a layer's output gains x @ down @ up

# Options that we compute, that the saved weights already reflect, or that matter only in training.
# Any other must be unset, so that a variant which PEFT adds later is refused too.
_UNDERSTOOD = frozenset(
    {
        *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
        *(
            "target_modules",
            "exclude_modules",
            "layers_to_transform",
            "layers_pattern",
            "ensure_weight_tying",
        ),
        *(
            "auto_mapping",
            "base_model_name_or_path",
            "revision",
            "task_type",
            "inference_mode",
            "peft_version",
        ),
        *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    }
)
# The other initializations rewrite the base model's weights.
_HARMLESS = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_WEIGHT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


class Adapters:
    def __init__(self, folders: Mapping[str, str], model: Any) -> None:
        self.updates: dict[Module, Updates] = {}
        self.active: dict[str, Tensor | None] = {}  # the rows of each adapter in this pass; None is all
        self._device = model.device
        for name, folder in folders.items():
            try:
                for layer, update in _read(Path(folder), model).items():
                    self.updates.setdefault(layer, {})[name] = update
            except Exception as error:
                reason = " ".join(str(error).split())
                raise StartupError(f"Cannot use the adapter {name!r} in {folder}: {reason}") from error

    def select(self, chunks: list[Chunk], *, wanted_only: bool = False) -> None:
        """Say whose rows the next products compute."""
        rows: dict[str, list[int]] = {}
        total = 0
        for chunk in chunks:
            count = chunk.wanted if wanted_only else chunk.size
            if count and (adapter := chunk.sequence.request.adapter) is not None:
                rows.setdefault(adapter, []).extend(range(total, total + count))
            total += count
        self.active = {
            adapter: None if len(own) == total else torch.tensor(own, device=self._device)
            for adapter, own in rows.items()
        }

    def apply(self, updates: Updates, x: Tensor, output: Tensor) -> None:
        """Add to a layer's output. Like PEFT, this computes in float32 whatever the model's type."""
        for adapter, rows in self.active.items():
            if adapter in updates:
                down, up = updates[adapter]
                if rows is None:
                    output += x.float() @ down @ up
                else:
                    output.index_add_(
                        -2, rows, (x.index_select(-2, rows).float() @ down @ up).to(output.dtype)
                    )

    def hook(self) -> None:
        """Make the adapted layers apply their updates whenever the model calls them."""
        for layer, updates in self.updates.items():
            layer.register_forward_hook(partial(self._after_layer, updates))

    def _after_layer(self, updates: Updates, _: Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self.apply(updates, inputs[0], output)


def _read(folder: Path, model: Any) -> dict[Module, tuple[Tensor, Tensor]]:
    options = _read_options(folder)
    weights = _read_weights(folder)
    names = set()
    for key in weights:
        if not (match := _WEIGHT_NAME.fullmatch(key)):
            raise ValueError(f"it holds {key}, which is no LoRA weight of a linear layer. Merge it instead.")
        names.add(match[1])
    if not names:
        raise ValueError("it holds no weights.")
    updates = {}
    for name in sorted(names):
        layer, inputs, outputs = _linear_layer(model, name)
        down, up = (weights.get(f"base_model.model.{name}.lora_{half}.weight") for half in "AB")
        rank = _patterned(options.get("rank_pattern"), name, options.get("r", 8))
        if down is None or up is None or down.shape != (rank, inputs) or up.shape != (outputs, rank):
            raise ValueError(f"its weights for {name} do not fit this model at rank {rank}.")
        alpha = _patterned(options.get("alpha_pattern"), name, options.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
        updates[layer] = (down.float().T.to(model.device, copy=True), (up.float().T * scale).to(model.device))
    return updates


def _read_options(folder: Path) -> dict[str, Any]:
    file = folder / "adapter_config.json"
    if not file.is_file():
        raise ValueError("there is no adapter_config.json. Give the folder that PEFT saved.")
    options: dict[str, Any] = json.loads(file.read_bytes())
    if options.get("peft_type") != "LORA":
        raise ValueError(f"its peft_type is {options.get('peft_type')}, and only LORA is supported.")
    for option, value in options.items():
        if value and option not in _UNDERSTOOD and value not in _HARMLESS.get(option, ()):
            raise ValueError(
                f"its option {option}={value!r} is not supported. Merge it into the model instead."
            )
    return options


def _read_weights(folder: Path) -> dict[str, Tensor]:
    if (file := folder / "adapter_model.safetensors").is_file():
        return load_file(file)
    if (file := folder / "adapter_model.bin").is_file():
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    raise ValueError("there is no adapter_model.safetensors or adapter_model.bin.")


def _linear_layer(model: Any, name: str) -> tuple[Module, int, int]:
    """The layer of that name, with the widths of its input and output."""
    try:
        layer = model.get_submodule(name)
    except AttributeError:
        raise ValueError(f"it adapts {name}, which this model does not have.") from None
    # The output layer and a mixture's experts see only some of a batch's rows.
    if layer is not model.get_output_embeddings() and ".experts." not in name:
        if isinstance(layer, torch.nn.Linear):
            return layer, layer.in_features, layer.out_features
        if isinstance(layer, Conv1D):
            return layer, layer.weight.shape[0], layer.weight.shape[1]
    raise ValueError(f"adapting {name} is not supported. Merge it into the model instead.")


def _patterned(patterns: Mapping[str, float] | None, name: str, default: float) -> float:
    """The value of the first pattern that matches the end of a layer's name."""
    matches = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(matches, default)
