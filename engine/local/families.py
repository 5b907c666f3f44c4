"""Which path computes an architecture exactly. Whatever is not known to be safe takes the plain one."""

from __future__ import annotations

from typing import Any, Literal

Path = Literal["fused", "packed", "plain"]

_LLAMA_SHAPED = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "granitemoehybrid"})

# Their tokens meet only in causal attention, which they call through transformers' `AttentionInterface`.
_PACKABLE = _LLAMA_SHAPED | {
    *("cohere", "gemma", "glm4", "gpt_neox", "granitemoe", "mixtral", "olmo", "olmo2"),
    *("phi", "phi3", "qwen3_moe", "starcoder2"),
}

# Attention only, though with windows, caps or sinks: their own caches take a prompt in pieces.
_SPLITTABLE = _PACKABLE | {"cohere2", "gemma2", "gemma3_text", "gpt2", "gpt_oss", "olmo3"}

_FIXED_ROPE = frozenset({"default", "linear", "llama3", "yarn"})
_FULL_ATTENTION = frozenset({"attention", "full_attention"})


def choose_path(model: Any, context_length: int) -> Path:
    config = model.config
    if not (splits_prompts(model) and config.model_type in _PACKABLE):
        return "plain"
    if getattr(config, "quantization_config", None) or _has_window(config, context_length):
        return "plain"
    dense = not getattr(config, "num_local_experts", 0)
    return (
        "fused" if config.model_type in _LLAMA_SHAPED and dense and config.hidden_act == "silu" else "packed"
    )


def splits_prompts(model: Any) -> bool:
    """Whether a prompt computed in pieces gives what it gives whole."""
    config = model.config
    return (
        type(model).__module__.startswith("transformers.models.")
        and config.model_type in _SPLITTABLE
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and _layer_types(config) <= _FULL_ATTENTION | {"sliding_attention"}
        and _rope_types(config) <= _FIXED_ROPE
    )


def rope_switch(config: Any) -> int:
    """The length past which LongRoPE changes its frequencies, and so voids a cache. -1 if there is none."""
    config = config.get_text_config()
    if "longrope" not in _rope_types(config):
        return -1
    name = "original_max_position_embeddings"
    return int(_rope(config).get(name) or getattr(config, name, config.max_position_embeddings))


def _has_window(config: Any, context_length: int) -> bool:
    window = getattr(config, "sliding_window", None)
    return window is not None and window < context_length


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _rope_types(config: Any) -> set[str]:
    rope = _rope(config)
    kinds = [value for value in rope.values() if isinstance(value, dict)] or [rope]  # one for each layer type
    return {kind.get("rope_type") or kind.get("type") or "default" for kind in kinds}
