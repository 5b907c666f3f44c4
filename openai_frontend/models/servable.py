"""Refuses a checkpoint that an engine cannot serve, from its config alone, before weights are downloaded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from engine.config import EngineTraits, Task
from engine.files import read_json_object
from engine.model_folder import is_mistral_format, language_config
from openai_frontend.errors import StartupError

_LANGUAGE_MODEL = re.compile(r"(ForCausalLM|LMHeadModel)$")
_OTHER_HEAD = re.compile(r"For\w*(Classification|CTC|QuestionAnswering|Detection|Segmentation)$")


def check_servable(
    folder: Path, source: str, engine: EngineTraits, task: Task, trust_remote_code: bool
) -> None:
    """For the engines that load weights. `source` is the model's name as the operator gave it."""
    if is_mistral_format(folder):
        if engine.uses_transformers:
            raise StartupError(
                f"{source} is in Mistral's own format (params.json, and no config.json), which only "
                "TensorRT-LLM loads. For the embedded engine, choose a copy in transformers' format."
            )
        return
    if not (folder / "config.json").is_file():
        raise StartupError(f"{source} has no config.json. Give a model in transformers' format.")

    config = read_json_object(folder / "config.json")
    if task == "generate":
        reason = _why_it_cannot_generate(config)
        if reason:
            raise StartupError(f"Cannot serve {source}: {reason}")
    if engine.uses_transformers:
        _check_transformers_can_load(config, source, trust_remote_code)
    else:
        import_module(engine.module).check_checkpoint(folder, trust_remote_code)


def _why_it_cannot_generate(config: Mapping[str, Any]) -> str | None:
    """None for an architecture that transformers does not know, since TensorRT-LLM knows more of them."""
    model_type = config.get("model_type")
    architectures = config.get("architectures") or [model_type]
    name = str(architectures[0])
    if _LANGUAGE_MODEL.search(name):
        return None
    if config.get("is_encoder_decoder"):
        return f"{name} is an encoder-decoder model, and only decoder-only language models can generate here."
    not_text_to_text = f"{name} is not a model that generates text from text."
    if _OTHER_HEAD.search(name):
        return not_text_to_text

    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto

    # transformers can build a language model from an encoder such as BERT, but its weights are not one.
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if name.endswith("ForMaskedLM") or (is_encoder and not config.get("is_decoder")):
        return (
            f"{name} is an encoder, which cannot generate text. For embeddings, choose a "
            "sentence-transformers model, or pass --task embed."
        )

    generating_types = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    own_types = {model_type, language_config(config).get("model_type")}
    is_known = model_type in CONFIG_MAPPING and not config.get("auto_map")
    may_generate = bool(own_types & generating_types) or name.endswith("ForConditionalGeneration")
    if is_known and not may_generate:
        return not_text_to_text
    return None


def _check_transformers_can_load(config: Mapping[str, Any], source: str, trust_remote_code: bool) -> None:
    import transformers

    model_type = config.get("model_type")
    if model_type in transformers.CONFIG_MAPPING:
        return
    if "AutoConfig" in (config.get("auto_map") or {}):
        if trust_remote_code:
            return
        raise StartupError(
            f"{source} runs code of its own. If you trust that code, pass --trust-remote-code."
        )
    if "pretrained_config" in config:
        raise StartupError(f"{source} is a prebuilt TensorRT engine, which needs --engine tensorrt-llm.")
    if model_type is None:
        raise StartupError(
            f"{source} has no model_type in config.json. Give a model in transformers' format."
        )
    raise StartupError(
        f"The embedded engine cannot serve {source}: transformers {transformers.__version__} does not know "
        f"the model type {model_type!r}. Upgrade transformers, or use TensorRT-LLM."
    )
