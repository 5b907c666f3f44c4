"""Loading a model through transformers, on the right device and in the right type."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.local.memory import free_bytes, in_words

_DTYPES = {
    **dict.fromkeys(("float32", "float", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "half", "fp16"), torch.float16),
}


def load_model(config: EngineConfig) -> Any:
    folder, device = Path(config.model), _device(config.device)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{folder} has no config.json. Give a model in the transformers format.")
    source: dict[str, Any] = {"trust_remote_code": config.trust_remote_code, "local_files_only": True}
    architecture = transformers.AutoConfig.from_pretrained(folder, **source)
    dtype = _dtype(config.dtype, device, architecture)
    _check_room(folder, dtype, device)
    if getattr(architecture.get_text_config(), "attn_logit_softcapping", None):
        source["attn_implementation"] = "eager"  # the default one leaves the cap out
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **source
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # which transformers fills with random numbers
        raise StartupError(
            f"{folder} lacks {len(missing)} of the weights of a {type(model).__name__}, "
            f"such as {missing[0]}. Give a complete text-generation model."
        )
    return model.to(device).eval().requires_grad_(False)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except Exception as error:
        raise StartupError(f"PyTorch cannot use the device {name!r} here. Try --device cpu.") from error


def _dtype(name: str, device: torch.device, architecture: Any) -> torch.dtype:
    if name in _DTYPES:
        return _DTYPES[name]
    if name != "auto":
        raise StartupError(
            f"The embedded engine has no dtype {name!r}. Use auto, float32, bfloat16 or float16."
        )
    if device.type == "cuda":
        if getattr(architecture, "dtype", None) == torch.float16:
            return torch.float16
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if device.type == "cpu" and native else torch.float32


def _check_room(folder: Path, dtype: torch.dtype, device: torch.device) -> None:
    """Refuse before loading, since a process that outgrows its memory is killed without a word."""
    files = set(folder.glob("model.safetensors"))
    if not files and (index := folder / "model.safetensors.index.json").is_file():
        files = {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    parameters = 0
    for file in files:
        with safe_open(file, "pt") as weights:
            names = weights.keys()
            parameters += sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    needed = parameters * dtype.itemsize or sum(f.stat().st_size for f in folder.glob("pytorch_model*.bin"))
    needed += needed // 4  # for the copies that converting and packing make
    if needed > (free := free_bytes(device)):
        advice = "--dtype bfloat16 or a smaller model" if dtype == torch.float32 else "a smaller model"
        raise StartupError(
            f"Loading the model takes {in_words(needed)} of memory on {device}, "
            f"and {in_words(free)} is free. Free some, or use {advice}."
        )
