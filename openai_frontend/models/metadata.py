"""What a model's config.json and generation_config.json say about it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.config import Task
from openai_frontend.errors import StartupError

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")

# The sampling options that a model or an operator may give defaults for, with their ranges.
DEFAULT_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "max_new_tokens": (1, 2**31),
}


@dataclass(frozen=True)
class Metadata:
    task: Task
    context_length: int | None
    vocab_size: int | None
    eos_token_ids: tuple[int, ...]
    defaults: Mapping[str, float]  # by the names of `DEFAULT_RANGES`


def read_metadata(folder: Path, overrides: Mapping[str, float]) -> Metadata:
    whole = _read_json(folder / "config.json")
    config = whole.get("pretrained_config") or whole  # A prebuilt TensorRT engine wraps the model's config.
    config = {**config, **(config.get("text_config") or {})}
    generation = _read_json(folder / "generation_config.json")
    if "model_type" in whole and not (_context_length(config) and "vocab_size" in config):
        config = {**_class_defaults(folder), **config}
    return Metadata(
        task=_task(folder, config),
        context_length=whole.get("build_config", {}).get("max_seq_len") or _context_length(config),
        vocab_size=config.get("vocab_size"),
        eos_token_ids=_ids(generation.get("eos_token_id", config.get("eos_token_id"))),
        defaults=_defaults(generation, overrides),
    )


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}.") from error
    if not isinstance(content, dict):
        raise StartupError(f"Cannot read {path}: it must hold a JSON object.")
    return content


def _class_defaults(folder: Path) -> dict[str, Any]:
    """A config.json may leave out whatever equals the default of its class in transformers."""
    from transformers import AutoConfig

    try:
        return dict(AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config().to_dict())
    except (ValueError, OSError, ImportError):  # a class that only the model's own code defines
        return {}


def _task(folder: Path, config: Mapping[str, Any]) -> Task:
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return "rerank"
    return "embed" if (folder / "modules.json").is_file() else "generate"


def _context_length(config: Mapping[str, Any]) -> int | None:
    length: int | None = next((config[key] for key in CONTEXT_KEYS if config.get(key)), None)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if length and rope.get("rope_type", rope.get("type")) == "yarn":
        # Model cards tell users to add YaRN to the config, and to leave the length as it is.
        original = rope.get("original_max_position_embeddings", length)
        return max(length, int(original * (rope.get("factor") or 1)))
    return length


def _ids(value: int | list[int] | None) -> tuple[int, ...]:
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)


def _defaults(generation: Mapping[str, Any], overrides: Mapping[str, float]) -> dict[str, float]:
    defaults = {name: generation[name] for name in DEFAULT_RANGES if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    defaults.update(overrides)
    for name, value in defaults.items():
        if name not in DEFAULT_RANGES:
            raise StartupError(
                f"--defaults: unknown option {name!r}. Choose from {', '.join(DEFAULT_RANGES)}."
            )
        low, high = DEFAULT_RANGES[name]
        if not isinstance(value, int | float) or not low <= value <= high:
            raise StartupError(f"The default {name} must be from {low} to {high}. Set it with --defaults.")
    return defaults
