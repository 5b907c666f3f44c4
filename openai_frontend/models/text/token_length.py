"""Bounds how many characters of input one token can cover, to refuse a huge prompt without encoding it."""

import json
from collections.abc import Iterator
from typing import Any

# Where a pipeline can delete text, or fold any amount of it into one token, there is no true bound, so
# this one is assumed. Only a prompt that is almost all such text comes near it.
_ASSUMED_BOUND = 1024
_MOST_COMPOSED = 4  # code points that Unicode normalization can join into one character
_KEEPS_TEXT = {"ByteLevel", "Metaspace", "Digits", "Prepend", "NFC", "NFD", "NFKC", "NFKD", "Lowercase"}


def longest_token(hf: Any, longest_spelling: int) -> int:
    """In characters of input. `longest_spelling` is the length of the vocabulary's longest entry."""
    assumed = max(longest_spelling, _ASSUMED_BOUND)
    pipeline = getattr(hf, "backend_tokenizer", None)
    absorbs_spaces = any(token.lstrip or token.rstrip for token in hf.added_tokens_decoder.values())
    if pipeline is None or absorbs_spaces:
        return assumed

    stages: list[dict[str, Any]] = []
    for part in (pipeline.normalizer, pipeline.pre_tokenizer):
        if part is not None:
            stages += _flatten(json.loads(part.__getstate__()))
    kinds = {stage["type"] for stage in stages}
    knows_every_byte = "ByteLevel" in kinds or getattr(pipeline.model, "byte_fallback", False)
    if not knows_every_byte or not all(_keeps_text(stage) for stage in stages):
        return assumed
    if "NFC" in kinds or "NFKC" in kinds:
        return longest_spelling * _MOST_COMPOSED
    return longest_spelling


def _flatten(stage: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _flatten(inner)
    else:
        yield stage


def _keeps_text(stage: dict[str, Any]) -> bool:
    """Whether the stage never drops characters."""
    if stage["type"] == "Replace":
        return "String" in stage["pattern"] and len(stage["content"]) >= len(stage["pattern"]["String"])
    if stage["type"] in ("Split", "Punctuation"):
        # An inverted pattern lists what to keep. Only tiktoken's are inverted, and they match everything.
        return bool(stage["behavior"] != "Removed" or stage.get("invert"))
    return stage["type"] in _KEEPS_TEXT
