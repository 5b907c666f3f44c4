"""A model's tokens as llguidance should see them: each one as the bytes that it writes.

Left to itself, llguidance keeps added tokens apart from text, so a grammar would have to know which pieces
of its markers are tokens. Here, as in xgrammar, `<tool_call>` is matched by its token where it has one.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from engine.errors import RequestRejected

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NEVER = b"\xff<unused>"  # llguidance allows a token that starts with 0xFF only by name
_LEAD = "\x02"  # takes the space that SentencePiece puts before a text, and merges with nothing


class Vocabulary:
    """Has what llguidance's `TokenizerWrapper` reads. Its end token is an extra one, past the real ids."""

    bos_token_id = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = size
        self.tokens = [_NEVER] * size + [b"\xff<end>"]
        self.added: dict[int, str] = {}
        self.special: set[int] = set()  # the added tokens that decoding may leave out
        alphabet = _byte_level_alphabet() if _is_byte_level(tokenizer) else None
        for piece, token_id in tokenizer.get_vocab().items():
            if token_id < size:
                self.tokens[token_id] = _piece_bytes(piece, alphabet) or _NEVER
        named = set(tokenizer.all_special_ids)
        for token_id, added in tokenizer.added_tokens_decoder.items():
            if token_id < size:
                self.tokens[token_id] = added.content.encode() or _NEVER
                self.added[token_id] = added.content
                if added.special or token_id in named:
                    self.special.add(token_id)
        self.byte_ids = {token[0]: i for i, token in enumerate(self.tokens) if len(token) == 1}
        self._lead_length = len(self._encode(_LEAD))

    def __call__(self, text: bytes | str) -> list[int]:
        """Tokenize text that the grammar forces, so that the model reads it as it was trained to."""
        data = text.encode() if isinstance(text, str) else text
        ids = self._encode(_LEAD + data.decode(errors="replace"))[self._lead_length :]
        if b"".join(self.tokens[min(i, self.eos_token_id)] for i in ids) == data:
            return ids
        return [self.byte_ids[byte] for byte in data if byte in self.byte_ids]  # a normalizer changed it

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _is_byte_level(tokenizer: PreTrainedTokenizerBase) -> bool:
    pieces = "".join(tokenizer.tokenize("a a"))
    if "Ġ" not in pieces and "▁" not in pieces and " " not in pieces:
        raise RequestRejected("Constrained output needs a byte-level or SentencePiece tokenizer.")
    return "Ġ" in pieces


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level vocabularies write the unprintable bytes, in order, as the characters from U+0100 on."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return dict(enumerate(unprintable, 0x100))


def _piece_bytes(piece: str, alphabet: dict[int, int] | None) -> bytes:
    if alphabet:
        return piece.translate(alphabet).encode("latin-1", "ignore")
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()
