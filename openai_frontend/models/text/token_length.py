"""Bounds how many characters of input one token can cover, so that a hopeless prompt needs no encoding."""

import json
from collections.abc import Iterator
from typing import Any

# Where a pipeline can delete text, or fold any amount of it into one token, there is no true bound. Only
# a prompt that is almost all such text comes near this one.
_GENEROUS = 1024
_MOST_COMPOSED = 4  # code points that Unicode normalization can join into one character
_KEEPS_TEXT = {"ByteLevel", "Metaspace", "Digits", "Prepend", "NFC", "NFD", "NFKC", "NFKD", "Lowercase"}


def longest_token(hf: Any, longest_spelling: int) -> int:
    backend = getattr(hf, "backend_tokenizer", None)
    if backend is None or any(token.lstrip or token.rstrip for token in hf.added_tokens_decoder.values()):
        return max(longest_spelling, _GENEROUS)
    stages = [
        stage
        for part in (backend.normalizer, backend.pre_tokenizer)
        if part is not None
        for stage in _flatten(json.loads(part.__getstate__()))
    ]
    kinds = {stage["type"] for stage in stages}
    knows_every_byte = "ByteLevel" in kinds or getattr(backend.model, "byte_fallback", False)
    if not knows_every_byte or not all(map(_keeps_text, stages)):
        return max(longest_spelling, _GENEROUS)
    return longest_spelling * (_MOST_COMPOSED if kinds & {"NFC", "NFKC"} else 1)


def _flatten(stage: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _flatten(inner)
    else:
        yield stage


def _keeps_text(stage: dict[str, Any]) -> bool:
    if stage["type"] == "Replace":
        return "String" in stage["pattern"] and len(stage["content"]) >= len(stage["pattern"]["String"])
    if stage["type"] in ("Split", "Punctuation"):
        # Inverted, the pattern lists what to keep, and tiktoken's patterns, written so, match everything.
        return bool(stage["behavior"] != "Removed" or stage.get("invert"))
    return stage["type"] in _KEEPS_TEXT
