"""What a sentence-transformers folder says about a model, in the old file formats and the new."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import StartupError

# In the order in which their results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True, slots=True)
class Layout:
    transformer: Path
    max_length: int | None
    pooling: tuple[str, ...]
    head: tuple[tuple[str, Path], ...]  # the Dense and Normalize modules after pooling
    activation: str | None  # a reranker's, as the name of a torch class


def read_json(path: Path) -> Any:
    """An empty mapping if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}.") from error


def read_layout(folder: Path, *, reranker: bool) -> Layout:
    listed = read_json(folder / "modules.json")
    modules = [(_kind(module["type"]), folder / module["path"]) for module in listed] or [
        ("Transformer", folder)
    ]
    for position, (kind, _) in enumerate(modules):
        after = () if reranker else ("Pooling",) if position == 1 else ("Dense", "Normalize")
        if kind not in (after if position else ("Transformer",)):
            known = (
                "one Transformer" if reranker else "a Transformer, then Pooling, then any Dense and Normalize"
            )
            raise StartupError(
                f"The module {kind} in {folder / 'modules.json'} is not supported. Use a model with {known}."
            )
    transformer = modules[0][1]
    config = read_json(transformer / "config.json")
    if len(modules) > 1:
        pooling = _pooling_modes(modules[1][1] / "config.json")
    else:  # sentence-transformers' choice for a bare model
        causal = (config.get("architectures") or [""])[0].endswith("ForCausalLM") and config.get(
            "is_causal", True
        )
        pooling = ("lasttoken" if causal else "mean",)
    max_length = read_json(transformer / "sentence_bert_config.json").get("max_seq_length")
    activation = (
        read_json(folder / "config_sentence_transformers.json").get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    max_length = max_length or read_json(transformer / "tokenizer_config.json").get("model_max_length")
    return Layout(
        transformer, int(max_length) if max_length else None, pooling, tuple(modules[2:]), activation
    )


def _kind(name: str) -> str:
    """The library has moved its classes between modules; anybody else's class keeps its full name."""
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _pooling_modes(path: Path) -> tuple[str, ...]:
    config = read_json(path)
    if not config:
        raise StartupError(f"{path} is missing. Download the whole model, with its subfolders.")
    named = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    if unknown := set(modes) - set(_POOLING_FLAGS.values()):
        raise StartupError(f"The pooling mode {min(unknown)!r} in {path} is not supported.")
    return modes
