"""Checking PEFT adapters before the engine starts, and the `lora_config` that they need.

The engine reads an adapter at its first request, and in 1.2 one that fails to load ends the worker.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from engine.errors import StartupError

MAX_ON_GPU = 8  # adapters, unless the operator's `lora_config` says otherwise

_MODULES = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_dense": "o_proj",
    "mlp_h_to_4h": "gate_proj",
    "mlp_4h_to_h": "down_proj",
    "mlp_gate": "up_proj",
    "mlp_gate_up": "gate_up_proj",
}
_QKV = frozenset({"attn_q", "attn_k", "attn_v"})  # fused in the engine, so all are adapted or none
_WRITES_HIDDEN = frozenset({"attn_dense", "mlp_4h_to_h"})  # the others read the hidden state
_WEIGHT = re.compile(r".*\.(?P<layer>\d+)\..*?(?P<module>\w+)\.lora_(?P<half>[AB])\.weight")
_UNSUPPORTED = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern")


class _Given(BaseModel):
    """What we read of the operator's own `lora_config`."""

    max_lora_rank: PositiveInt | None = None
    max_loras: PositiveInt | None = None
    lora_target_modules: list[str] = []
    trtllm_modules_to_hf_modules: dict[str, str] = {}


def lora_config(
    adapters: Mapping[str, str], model_config: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The operator's block, completed so that every adapter fits."""
    try:
        limits = _Given.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise StartupError(f"lora_config.{problem['loc'][0]}: {problem['msg']}.") from error
    engine_names = {hf: ours for ours, hf in (limits.trtllm_modules_to_hf_modules or _MODULES).items()}
    top_rank, targets = 1, set(limits.lora_target_modules)
    for name, folder in adapters.items():
        try:
            rank = _rank(Path(folder))
            targets |= _adapted_modules(_shapes(Path(folder)), rank, engine_names, model_config)
            if rank > (limits.max_lora_rank or rank):
                raise ValueError(f"its rank is {rank}, so raise lora_config.max_lora_rank")
        except (OSError, ValueError) as error:
            raise StartupError(f"The adapter {name} ({folder}) cannot be served: {error}.") from error
        top_rank = max(top_rank, rank)
    on_gpu = limits.max_loras or min(len(adapters), MAX_ON_GPU)
    return {
        "max_cpu_loras": max(len(adapters), on_gpu),
        **given,
        "max_loras": on_gpu,
        "max_lora_rank": limits.max_lora_rank or top_rank,
        "lora_target_modules": sorted(targets | _QKV if targets & _QKV else targets),
    }


def _rank(folder: Path) -> int:
    path = folder / "adapter_config.json"
    if not path.is_file():
        raise ValueError("it has no adapter_config.json; give the folder that PEFT saved")
    try:
        settings = json.loads(path.read_text("utf-8"))  # as the engine reads it
    except ValueError as error:
        raise ValueError(f"adapter_config.json is not valid JSON ({error})") from error
    if not isinstance(settings, dict) or settings.get("peft_type", "LORA") != "LORA":
        raise ValueError("it is not a LoRA adapter")
    for key in _UNSUPPORTED:
        if settings.get(key):
            raise ValueError(f"TensorRT-LLM does not apply its {key}; merge it into the model instead")
    rank = settings.get("r")
    if not isinstance(rank, int) or rank < 1 or not isinstance(settings.get("lora_alpha"), int | float):
        raise ValueError("adapter_config.json needs the numbers r and lora_alpha")
    return rank


def _shapes(folder: Path) -> dict[str, list[int]]:
    from safetensors import SafetensorError, safe_open

    path = folder / "adapter_model.safetensors"
    if not path.is_file():
        raise ValueError("it has no adapter_model.safetensors; save it again with a current PEFT")
    try:
        with safe_open(path, framework="np") as weights:
            return {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"adapter_model.safetensors is damaged ({error})") from error


def _adapted_modules(
    shapes: Mapping[str, list[int]],
    rank: int,
    engine_names: Mapping[str, str],
    model_config: Mapping[str, Any],
) -> set[str]:
    model_config = model_config.get("text_config") or model_config
    hidden, layers = model_config.get("hidden_size"), model_config.get("num_hidden_layers")
    modules = set()
    for key, shape in shapes.items():
        match = _WEIGHT.fullmatch(key)
        if match is None or match["module"] not in engine_names or len(shape) != 2:
            raise ValueError(f"TensorRT-LLM cannot apply its weight {key}")
        module, is_a = engine_names[match["module"]], match["half"] == "A"
        if f"{key[: match.start('half')]}{'B' if is_a else 'A'}.weight" not in shapes:
            raise ValueError(f"the other half of {key} is missing")
        inner, outer = shape if is_a else reversed(shape)
        if inner != rank:
            raise ValueError(f"{key} has rank {inner}, but adapter_config.json says {rank}")
        meets_hidden = module in _MODULES and is_a != (module in _WRITES_HIDDEN)
        if (hidden and meets_hidden and outer != hidden) or (layers and int(match["layer"]) >= layers):
            raise ValueError(f"it was trained for another model: {key} does not fit this one")
        modules.add(module)
    if not modules:
        raise ValueError("it holds no weights")
    return modules
