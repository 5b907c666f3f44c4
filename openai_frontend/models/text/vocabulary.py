"""What each token stands for: its bytes in the middle of a text, worked out on first use."""

import re
from collections.abc import Callable
from typing import Any

from openai_frontend.models.text.samples import PROSE

# GPT-2's alphabet: a printable byte stands for itself, and the others are numbered from U+0100.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    """The two tables fill as tokens are met, and so are bounded by the vocabulary's size."""

    def __init__(self, hf: Any, size: int) -> None:
        self._hf = hf
        self._size = size
        self._added = {token_id: token.content for token_id, token in hf.added_tokens_decoder.items()}
        self._bytes: dict[int, bytes] = {}
        self.texts: dict[int, str] = {}  # the tokens that are whole characters

        ids = hf.encode(PROSE, add_special_tokens=False, verbose=False)
        tokens = hf.convert_ids_to_tokens([token_id for token_id in ids if token_id not in self._added])
        self._anchor = tokens[0]
        self._anchor_text = self._join([self._anchor])
        expected = self._join(tokens).encode()
        self._read: Callable[[Any], bytes] = self._read_in_context
        self.is_table = False  # whether a text is its tokens' bytes, joined
        self.drops_first_space = False
        for read in (_read_byte_level, _read_sentencepiece, _read_raw, self._read_in_context):
            joined = b"".join(map(read, tokens))
            # Some Python tokenizers leave byte tokens undecoded, so giving back the sample is proof too.
            if joined in (expected, b" " + expected) or joined.split() == PROSE.encode().split():
                self._read, self.is_table = read, True
                self.drops_first_space = joined.startswith(b" ") and not expected.startswith(b" ")
                break

    def token_bytes(self, token_id: int) -> bytes:
        data = self._bytes.get(token_id)
        if data is None:
            token = self._token(token_id)
            if token is None:
                return b""
            data = self._read(token)
            is_spelled_in_bytes = self._read in (_read_byte_level, _read_raw)
            if token_id in self._added and (is_spelled_in_bytes or _is_markup(token)):
                data = self._added[token_id].encode()
            if _is_text(data):
                self.texts[token_id] = data.decode()
            self._bytes[token_id] = data
        return data

    def decode(self, ids: list[int]) -> str:
        """By the tokenizer's own code."""
        return self._join([token for token in map(self._token, ids) if token is not None])

    def _token(self, token_id: int) -> Any:
        if not 0 <= token_id < self._size:
            return None
        try:
            return self._hf.convert_ids_to_tokens(token_id)
        except (KeyError, IndexError):  # a gap in the numbering
            return None

    def _join(self, tokens: list[Any]) -> str:
        return str(self._hf.convert_tokens_to_string(tokens)) if tokens else ""

    def _read_in_context(self, token: Any) -> bytes:
        return self._join([self._anchor, token]).removeprefix(self._anchor_text).encode(errors="replace")


def _read_byte_level(token: str | bytes) -> bytes:
    if isinstance(token, str) and all(letter in _BYTE_OF for letter in token):
        return bytes(_BYTE_OF[letter] for letter in token)
    return _read_raw(token)


def _read_sentencepiece(token: str | bytes) -> bytes:
    if isinstance(token, bytes):
        return token
    if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("▁", " ").encode()


def _read_raw(token: str | bytes) -> bytes:
    """For vocabularies that spell a token as its bytes, or a byte as the character of that number."""
    if isinstance(token, bytes):
        return token
    return token.encode("latin-1" if len(token) == 1 and ord(token) < 256 else "utf-8")


def _is_markup(token: str | bytes) -> bool:
    """Markers such as DeepSeek's have a `▁` inside that is no space."""
    return isinstance(token, str) and token.startswith("<") and "▁" in token


def _is_text(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
