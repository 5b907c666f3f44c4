"""The bytes that each token of a Hugging Face tokenizer writes in the middle of a text.

Grammars match these bytes and clients read them, so both must come from this one conversion.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

Piece = str | bytes  # a token as its vocabulary spells it, such as "Ġthe", "▁the" or "<0x0A>"

# The spelling is found by reading this text back. It has spaces, a newline, and characters of 1 to 4 bytes.
_SAMPLE = "Hello world, it's 12345 o'clock . Unbelievably, we don't stop!\nCafé 日本語 😀 𓀀 end"

# GPT-2's alphabet writes a printable byte as itself, and the other bytes, in order, from U+0100 on.
# A character outside that alphabet is mapped to one that Latin-1 cannot encode.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE, 0x100)) | dict.fromkeys(_UNPRINTABLE, 0xFFFD)

_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


class TokenBytes:
    """Converts the ids below `size`. It keeps no table, so building it is quick."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._added = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items()}

        ids = tokenizer.encode(_SAMPLE, add_special_tokens=False, verbose=False)
        pieces = tokenizer.convert_ids_to_tokens(
            [token_id for token_id in ids if token_id not in self._added]
        )
        self._anchor = pieces[0]
        self._anchor_text = self._join([self._anchor])
        expected = self._join(pieces).encode()

        self._read: Callable[[Piece], bytes] = self._read_in_context
        # Whether a text is its tokens' bytes, joined. If not, only `decode` gives the exact text.
        self.is_table = False
        # Whether decoding removes the space that the first token of a text starts with.
        self.drops_first_space = False
        for read in (_read_byte_level, _read_sentencepiece, _read_raw, self._read_in_context):
            joined = b"".join(map(read, pieces))
            matches_decoder = joined in (expected, b" " + expected)
            # Some Python tokenizers leave byte tokens undecoded, so giving back the sample is proof too.
            matches_sample = joined.split() == _SAMPLE.encode().split()
            if matches_decoder or matches_sample:
                self._read = read
                self.is_table = True
                self.drops_first_space = joined.startswith(b" ") and not expected.startswith(b" ")
                break

    def of(self, token_id: int) -> bytes:
        """One token's bytes, which are empty for an id that has no token."""
        piece = self._piece(token_id)
        if piece is None:
            return b""
        return self._convert(token_id, piece)

    def table(self) -> list[bytes]:
        """`of` for every id in order, which is quicker than calling it for each."""
        table = [b""] * self._size
        for piece, token_id in self._tokenizer.get_vocab().items():
            if token_id < self._size:
                table[token_id] = self._convert(token_id, piece)
        for token_id in self._added:
            if token_id < self._size:
                table[token_id] = self.of(token_id)
        return table

    def decode(self, ids: list[int]) -> str:
        """The text by the tokenizer's own decoder. Ids that have no token are skipped."""
        return self._join([piece for piece in map(self._piece, ids) if piece is not None])

    def _convert(self, token_id: int, piece: Piece) -> bytes:
        if token_id in self._added:
            spelled_in_bytes = self._read in (_read_byte_level, _read_raw)
            if spelled_in_bytes or _is_markup(piece):
                return str(self._added[token_id]).encode()
        return self._read(piece)

    def _piece(self, token_id: int) -> Piece | None:
        if not 0 <= token_id < self._size:
            return None
        try:
            piece: Piece | None = self._tokenizer.convert_ids_to_tokens(token_id)
        except (KeyError, IndexError):  # a gap in the numbering
            return None
        return piece

    def _join(self, pieces: list[Piece]) -> str:
        if not pieces:
            return ""
        return str(self._tokenizer.convert_tokens_to_string(pieces))

    def _read_in_context(self, piece: Piece) -> bytes:
        """For any other spelling: what the piece adds to the decoded text after a known token."""
        text = self._join([self._anchor, piece])
        return text.removeprefix(self._anchor_text).encode(errors="replace")


def _read_byte_level(piece: Piece) -> bytes:
    if isinstance(piece, bytes):
        return piece
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return _read_raw(piece)


def _read_sentencepiece(piece: Piece) -> bytes:
    if isinstance(piece, bytes):
        return piece
    byte = _BYTE_FALLBACK.fullmatch(piece)
    if byte:
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def _read_raw(piece: Piece) -> bytes:
    """For vocabularies that spell a token as its bytes, or a byte as the character of that number."""
    if isinstance(piece, bytes):
        return piece
    if len(piece) == 1 and ord(piece) < 256:
        return piece.encode("latin-1")
    return piece.encode()


def _is_markup(piece: Piece) -> bool:
    """Markers such as DeepSeek's have a `▁` inside that is no space."""
    return isinstance(piece, str) and piece.startswith("<") and "▁" in piece
