"""From our configuration to the keywords of TensorRT-LLM's constructor, and the limits that they set.

Later sources win: our defaults, a Triton repository's options, flags that were given, the options file.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.trtllm.checkpoint import read_model_config
from engine.trtllm.lora import lora_config
from engine.trtllm.options_file import read_options_file

logger = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 2048  # TensorRT-LLM's own

# Options for work that the frontend does itself, and that would change what the engine returns.
_IGNORED = ("num_postprocess_workers", "postprocess_tokenizer_dir", "generation_config", "triton_config")


class Limits(BaseModel):
    """The options that the adapter itself depends on. The engine checks the rest."""

    max_seq_len: PositiveInt | None = None
    max_batch_size: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = 8192
    tensor_parallel_size: PositiveInt = 1
    pipeline_parallel_size: PositiveInt = 1
    context_parallel_size: PositiveInt = 1
    enable_attention_dp: bool = False
    enable_chunked_prefill: bool = False
    enable_iter_perf_stats: bool = True
    skip_tokenizer_init: bool = False
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    sampler_type: str = "auto"
    speculative_config: dict[str, Any] | None = None
    kv_cache_config: dict[str, Any] | None = None
    lora_config: dict[str, Any] | None = None
    backend: Literal["pytorch"] | None = None
    max_beam_width: Literal[1] | None = None
    encode_only: Literal[False] = False
    mm_encoder_only: Literal[False] = False

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.context_parallel_size

    @property
    def batches(self) -> int:
        """How many batches run at once: one for each pipeline stage and each data-parallel rank."""
        if self.enable_attention_dp:
            return self.pipeline_parallel_size * self.tensor_parallel_size
        return self.pipeline_parallel_size

    @property
    def max_running_requests(self) -> int | None:
        """How many requests the engine runs at once, if the options state a batch size."""
        if self.max_batch_size is None:
            return None
        return self.max_batch_size * self.batches


@dataclass(frozen=True, slots=True)
class LlmOptions:
    options: dict[str, Any]  # plain data
    limits: Limits
    prebuilt: bool  # the folder holds a TensorRT engine, not a checkpoint
    context_length: int
    max_prompt_tokens: int | None
    max_batch_size: int


def planned_limits(config: EngineConfig) -> Limits:
    """The limits that the flags and options set, such as `gpus` and `max_running_requests`.

    It needs neither TensorRT-LLM nor the model's files, and ignores `config`'s model and lengths.
    """
    options = _merged(config.llm_options, _flags(config), _file_options(config))
    options.pop("backend", None)  # Which backends are allowed depends on the model's files.
    return _check(options, config)


def make_plan(config: EngineConfig) -> LlmOptions:
    model_config = read_model_config(Path(config.model))
    build = model_config.get("build_config") if "pretrained_config" in model_config else None
    model_config = model_config.get("pretrained_config", model_config)

    defaults = _defaults(config) if build is None else _prebuilt_defaults(model_config)
    options = _merged(defaults, config.llm_options, _flags(config), _file_options(config))
    # The frontend has already read the model and tokenizer. Naming the tokenizer also keeps the engine from
    # taking the one in an adapter's folder.
    options |= {"model": config.model, "tokenizer": config.tokenizer or config.model}
    for name in _IGNORED:
        if options.pop(name, None):
            logger.info("Ignoring the engine option %s: the frontend does that work itself", name)
    if build is not None:
        options.pop("backend", None)
    limits = _check(options, config)
    options |= limits.model_dump(exclude_unset=True)  # so that the engine reads "64" as we did
    if config.adapters:
        if build is not None:
            _require_lora_plugin(build)
            options["enable_lora"] = True
        options["lora_config"] = lora_config(config.adapters, model_config, limits.lora_config or {})

    built = build or {}
    context = _least(config.context_length, limits.max_seq_len, built.get("max_seq_len"))
    prompt = _least(context, *_prompt_limits(limits, build))
    batch = _least(limits.max_batch_size or DEFAULT_BATCH_SIZE, built.get("max_batch_size"))
    batch *= limits.batches
    return LlmOptions(
        options, limits, build is not None, context, prompt if prompt < context else None, batch
    )


def validation_summary(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'])) or error.title}: "
        + ("no such option" if problem["type"] == "extra_forbidden" else problem["msg"])
        for problem in error.errors()
    )


def _defaults(config: EngineConfig) -> dict[str, Any]:
    return {
        "max_seq_len": config.context_length,  # the engine never reports a length that it chose itself
        "enable_chunked_prefill": True,  # or no prompt may be longer than one step's token budget
        "guided_decoding_backend": "xgrammar",
        "enable_iter_perf_stats": True,
    }


def _prebuilt_defaults(model_config: Mapping[str, Any]) -> dict[str, Any]:
    mapping = model_config.get("mapping") or {}
    return {
        "guided_decoding_backend": "xgrammar",
        "tensor_parallel_size": mapping.get("tp_size", 1),
        "pipeline_parallel_size": mapping.get("pp_size", 1),
    }


def _flags(config: EngineConfig) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    unset = EngineConfig(config.kind, config.model, config.context_length, config.vocab_size)
    names = (
        "trust_remote_code",
        "dtype",
        "max_batch_size",
        "max_num_tokens",
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "moe_expert_parallel_size",
    )
    flags = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(unset, name)}
    if config.kv_cache_free_gpu_memory_fraction is not None:
        flags["kv_cache_config"] = {"free_gpu_memory_fraction": config.kv_cache_free_gpu_memory_fraction}
    return flags


def _file_options(config: EngineConfig) -> dict[str, Any]:
    if config.extra_llm_api_options is None:
        return {}
    options = read_options_file(config.extra_llm_api_options)
    for name, place in (("model", "as MODEL"), ("tokenizer", "with --tokenizer")):
        if name in options:
            raise StartupError(f"{config.extra_llm_api_options}: remove {name}, and give it {place}.")
    return options


def _merged(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Blocks merge key by key, on every release. An empty `kv_cache_config:` line sets nothing."""
    merged: dict[str, Any] = {}
    for source in sources:
        for name, value in source.items():
            earlier = merged.get(name)
            if isinstance(value, Mapping):
                merged[name] = _merged(earlier if isinstance(earlier, Mapping) else {}, value)
            elif value is not None or name != "kv_cache_config":
                merged[name] = value
    return merged


def _check(options: Mapping[str, Any], config: EngineConfig) -> Limits:
    source = config.extra_llm_api_options or "The engine options"
    try:
        limits = Limits.model_validate(options)
    except ValidationError as error:
        raise StartupError(f"{source}: {validation_summary(error)}.") from error
    if limits.skip_tokenizer_init and limits.guided_decoding_backend:
        raise StartupError(
            f"{source}: guided decoding needs the engine's tokenizer. "
            'Remove skip_tokenizer_init, or add "guided_decoding_backend: null".'
        )
    return limits


def _require_lora_plugin(build: Mapping[str, Any]) -> None:
    if not build.get("plugin_config", {}).get("lora_plugin"):
        raise StartupError("The TensorRT engine cannot run adapters. Rebuild it with --lora_plugin auto.")


def _prompt_limits(limits: Limits, build: Mapping[str, Any] | None) -> list[int | None]:
    if limits.enable_chunked_prefill:
        return []
    if build is None:
        return [limits.max_num_tokens]
    plugins = build.get("plugin_config", {})
    packed = plugins.get("context_fmha") and plugins.get("remove_input_padding")
    return [
        limits.max_num_tokens if "max_num_tokens" in limits.model_fields_set else None,
        build.get("max_num_tokens"),
        None if packed else build.get("max_input_len"),
    ]


def _least(first: int, *others: int | None) -> int:
    return min([first, *filter(None, others)])
