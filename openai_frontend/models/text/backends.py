"""Three libraries that turn text into ids. The fastest one that gives transformers' ids is used."""

import logging
from array import array
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol

from tokenizers import pre_tokenizers

from openai_frontend.models.text.ranks import byte_level_splitter
from openai_frontend.models.text.reference import STAGES
from openai_frontend.models.text.samples import samples

logger = logging.getLogger(__name__)

# A made-up added token. Put before a text, it makes a pipeline treat that text as following a token.
_ANCHOR = "\ue000anchor\ue000"
# GPT-2's pattern, which a ByteLevel step with `use_regex` applies.
_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class Backend(Protocol):
    """Every backend is safe to share between threads, and never truncates or pads."""

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]: ...

    def encode_plain(self, text: str, at_start: bool) -> Sequence[int]:
        """Encode without matching added tokens. Unless `at_start`, the text comes right after one."""


class TransformersBackend:
    """For tokenizers written in Python, and any whose class does more than its Rust backend."""

    def __init__(self, hf: Any) -> None:
        self._hf = hf

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        return list(self._hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_plain(self, text: str, at_start: bool) -> Sequence[int]:
        if self._hf.is_fast:
            # In a fast tokenizer, `split_special_tokens` changes state that all threads share.
            return self.encode(text, False)
        return list(self._hf.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))


class RustBackend:
    """The tokenizers library. It uses a copy of the pipeline, since transformers reconfigures its own."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = _copy(pipeline)
        self._plain = _without_added_tokens(pipeline)
        self._plain.add_special_tokens([_ANCHOR])

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        return _run(self.pipeline, text, add_special_tokens)

    def encode_plain(self, text: str, at_start: bool) -> Sequence[int]:
        text = text.replace(_ANCHOR, "")
        if at_start:
            return _run(self._plain, text, False)
        # Some pipelines put a space before the start of the text, but not after a token.
        return _run(self._plain, _ANCHOR + text, False)[1:]


class FastokensBackend:
    """fastokens, which is several times quicker, with the tokenizers library for what it cannot do."""

    def __init__(self, reference: RustBackend) -> None:
        fastokens = import_module("fastokens")  # optional
        self._fast = fastokens.Tokenizer.from_json_str(_with_pattern_spelt_out(reference.pipeline).to_str())
        self._reference = reference
        self.encode_plain = reference.encode_plain

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        try:
            packed, _ = self._fast.encode_batch_flat([text], add_special_tokens)
        except Exception:  # such as a regex that ran out of stack
            return self._reference.encode(text, add_special_tokens)
        return array("I", packed)


def choose_backend(hf: Any, added_tokens: Sequence[str]) -> Backend:
    reference = TransformersBackend(hf)
    if not hasattr(hf, "backend_tokenizer"):
        return reference
    cases = [(text, add_special) for text in samples(added_tokens) for add_special in (False, True)]
    expected = [reference.encode(*case) for case in cases]

    def gives_same_ids(backend: Backend) -> bool:
        return [list(backend.encode(*case)) for case in cases] == expected

    rust = RustBackend(hf.backend_tokenizer)
    if not gives_same_ids(rust):
        return reference
    try:
        fast = FastokensBackend(rust)
        if gives_same_ids(fast):
            return fast
        logger.debug("fastokens gives other ids for this tokenizer, and is not used")
    except Exception as error:
        logger.debug("fastokens is not used: %s", error)
    return rust


def _with_pattern_spelt_out(pipeline: Any) -> Any:
    """The same pipeline, with a final ByteLevel step's built-in pattern as a step of its own.

    Where other steps come before ByteLevel, as in SmolLM2 and StarCoder, fastokens runs the built-in pattern
    on a slow regex engine. Spelling it out halves the time to encode.
    """
    is_sequence = isinstance(pipeline.pre_tokenizer, pre_tokenizers.Sequence)
    if not is_sequence:
        return pipeline
    steps = list(pipeline.pre_tokenizer)
    if not steps or not isinstance(steps[-1], pre_tokenizers.ByteLevel):
        return pipeline
    if not steps[-1].use_regex or steps[-1].add_prefix_space:
        return pipeline
    copy = _copy(pipeline)
    copy.pre_tokenizer = pre_tokenizers.Sequence([*steps[:-1], *byte_level_splitter(_BYTE_LEVEL_PATTERN)])
    return copy


def _run(pipeline: Any, text: str, add_special_tokens: bool) -> list[int]:
    # Only the batch calls release the GIL.
    ids: list[int] = pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def _without_added_tokens(pipeline: Any) -> Any:
    """A new pipeline that shares the vocabulary, which is slow to copy."""
    bare = type(pipeline)(pipeline.model)
    for name in STAGES:
        stage = getattr(pipeline, name)
        if stage is not None:
            setattr(bare, name, stage)
    return bare


def _copy(pipeline: Any) -> Any:
    added = pipeline.get_added_tokens_decoder()
    copy = _without_added_tokens(pipeline)
    copy.add_tokens([added[token_id] for token_id in sorted(added)])
    if copy.get_added_tokens_decoder() != added:
        # The tokens got other ids, as when the numbering has a gap. Only a full copy keeps them.
        copy = type(pipeline).from_str(pipeline.to_str())
        copy.no_truncation()
        copy.no_padding()
    copy.encode_special_tokens = pipeline.encode_special_tokens
    return copy
