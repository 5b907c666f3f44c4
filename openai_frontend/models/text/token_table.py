"""Remembers the bytes and text of each token that a reply has used."""

from contextlib import suppress
from typing import Any

from engine.token_bytes import TokenBytes


class TokenTable:
    """Its two tables fill as tokens are met, so the vocabulary's size bounds them."""

    def __init__(self, hf: Any, size: int) -> None:
        self._conversion = TokenBytes(hf, size)
        self._bytes: dict[int, bytes] = {}
        self.texts: dict[int, str] = {}  # only the tokens that are whole characters
        self.is_table = self._conversion.is_table
        self.drops_first_space = self._conversion.drops_first_space
        self.decode = self._conversion.decode

    def token_bytes(self, token_id: int) -> bytes:
        data = self._bytes.get(token_id)
        if data is not None:
            return data
        data = self._conversion.of(token_id)
        if data:  # An id with no token is not kept, since a client can send any number of those.
            self._bytes[token_id] = data
            with suppress(UnicodeDecodeError):
                self.texts[token_id] = data.decode()
        return data
