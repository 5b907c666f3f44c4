"""The ways to turn text into ids, from transformers' own to the quickest that proves equal to it."""

import logging
from array import array
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol

from openai_frontend.models.text.samples import samples

logger = logging.getLogger(__name__)

_ANCHOR = "\ue000anchor\ue000"


class Encoder(Protocol):
    """Every encoder is safe to share between threads, and never truncates or pads."""

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]: ...

    def encode_plain(self, text: str, at_start: bool) -> Sequence[int]:
        """Without looking for added tokens. Unless `at_start`, the text follows one."""


class TransformersEncoder:
    """For tokenizers written in Python, and any whose class does more than its Rust backend."""

    def __init__(self, hf: Any) -> None:
        self._hf = hf

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        return list(self._hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_plain(self, text: str, at_start: bool) -> Sequence[int]:
        if self._hf.is_fast:  # There, `split_special_tokens` flips a switch that every thread would see.
            return self.encode(text, False)
        return list(self._hf.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))


class RustEncoder:
    """The tokenizers library, on a copy of the pipeline, since each call of transformers' reconfigures it."""

    def __init__(self, backend: Any) -> None:
        self.backend = _copy(backend)
        self._plain = _without_added_tokens(backend)
        self._plain.add_special_tokens([_ANCHOR])

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        return _run(self.backend, text, add_special_tokens)

    def encode_plain(self, text: str, at_start: bool) -> Sequence[int]:
        if at_start:
            return _run(self._plain, text.replace(_ANCHOR, ""), False)
        # Some pipelines put a space before the start of the text, but not after a token.
        return _run(self._plain, _ANCHOR + text.replace(_ANCHOR, ""), False)[1:]


class FastokensEncoder:
    """fastokens, which is several times quicker, with the tokenizers library for what it cannot do."""

    def __init__(self, reference: RustEncoder) -> None:
        fastokens = import_module("fastokens")  # optional
        self._fast = fastokens.Tokenizer.from_json_str(reference.backend.to_str())
        self._reference = reference
        self.encode_plain = reference.encode_plain

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        try:
            packed, _ = self._fast.encode_batch_flat([text], add_special_tokens)
        except Exception:  # such as a regex that ran out of stack
            return self._reference.encode(text, add_special_tokens)
        return array("I", packed)


def choose_encoder(hf: Any, added_tokens: Sequence[str]) -> Encoder:
    reference = TransformersEncoder(hf)
    if not hasattr(hf, "backend_tokenizer"):
        return reference
    cases = [(text, wrap) for text in samples(added_tokens) for wrap in (False, True)]
    expected = [reference.encode(*case) for case in cases]

    def is_equal(encoder: Encoder) -> bool:
        return [list(encoder.encode(*case)) for case in cases] == expected

    rust = RustEncoder(hf.backend_tokenizer)
    if not is_equal(rust):
        return reference
    try:
        fast = FastokensEncoder(rust)
        if is_equal(fast):
            return fast
        logger.debug("fastokens gives other ids for this tokenizer, and is not used")
    except Exception as error:
        logger.debug("fastokens is not used: %s", error)
    return rust


def _run(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    # Only the batch calls release the GIL.
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def _without_added_tokens(backend: Any) -> Any:
    """A new pipeline that shares the vocabulary, which is slow to copy."""
    bare = type(backend)(backend.model)
    for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        if (value := getattr(backend, stage)) is not None:
            setattr(bare, stage, value)
    return bare


def _copy(backend: Any) -> Any:
    added = backend.get_added_tokens_decoder()
    copy = _without_added_tokens(backend)
    copy.add_tokens([added[token_id] for token_id in sorted(added)])
    if copy.get_added_tokens_decoder() != added:
        copy = type(backend).from_str(backend.to_str())
        copy.no_truncation()
        copy.no_padding()
    copy.encode_special_tokens = backend.encode_special_tokens
    return copy
