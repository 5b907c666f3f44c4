"""Our own chat templates, for the checkpoints that ship a Python encoder or none in place of one.

A template is several of the files here, joined. Only the files of its own format are in it, because the
tool call parser is chosen from the markers that a template's text holds.
"""

import json
import logging
from importlib.resources import files
from pathlib import Path
from typing import Any

from engine.files import read_json_object
from openai_frontend.models.text import Tokenizer, tekken

logger = logging.getLogger(__name__)

# By the `model_type` in config.json.
_DEEPSEEK = {
    "deepseek_v32": ("dsml", "deepseek_v32"),
    "deepseek_v4": ("dsml", "deepseek_v4"),
}

# By the `version` in tekken.json.
_MISTRAL = {
    "v7": "mistral_v7",
    "v11": "mistral_v11",
    "v13": "mistral_v13",
    "v15": "mistral_v13",
}


def builtin_source(folder: Path, tokenizer: Tokenizer, model_type: str | None) -> str | None:
    """The template for the checkpoint whose tokenizer is in `folder`, if we have one."""
    if model_type in _DEEPSEEK and "｜DSML｜" in tokenizer.added_tokens:
        logger.info("The checkpoint has no chat template, so ours for %s is used", model_type)
        return _join(*_DEEPSEEK[model_type])
    if (folder / tekken.FILE).is_file():
        return _mistral_source(read_json_object(folder / tekken.FILE), tokenizer)
    return None


def _mistral_source(tekken_file: dict[str, Any], tokenizer: Tokenizer) -> str | None:
    version = tekken_file["config"].get("version")
    if version not in _MISTRAL:
        logger.warning("We have no chat template for Tekken %s. Give one with --chat-template.", version)
        return None
    logger.info("The checkpoint has no chat template, so ours for Tekken %s is used", version)

    # From version 15, the file says which levels of reasoning effort the model was trained with.
    model_settings = tekken_file.get("model_settings_builder") or {}
    effort = model_settings.get("reasoning_effort") or {}
    variables = {
        "effort_levels": effort.get("values") or [],
        "default_effort": effort.get("default") or "",
        "think_tags": ["[THINK]", "[/THINK]"] if "[THINK]" in tokenizer.added_tokens else [],
    }
    header = "".join(f"{{%- set {name} = {json.dumps(value)} -%}}\n" for name, value in variables.items())
    return header + _join(_MISTRAL[version], "mistral")


def _join(*names: str) -> str:
    return "".join((files(__name__) / f"{name}.jinja").read_text(encoding="utf-8") for name in names)
