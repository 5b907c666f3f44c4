"""The facts about a checkpoint's layout that both the frontend and the engines need."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The keys under which a multimodal checkpoint keeps the config of its language model.
LANGUAGE_MODEL_KEYS = ("text_config", "llm_config", "language_config")


def is_mistral_format(folder: Path) -> bool:
    """Whether the checkpoint is in Mistral's own format only."""
    return (folder / "params.json").is_file() and not (folder / "config.json").is_file()


def language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a config that describes the language model: all of it, unless the model is multimodal."""
    for key in LANGUAGE_MODEL_KEYS:
        part = config.get(key)
        if part and isinstance(part, dict):
            return part
    return config
