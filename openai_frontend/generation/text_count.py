"""Counting the tokens of an engine that answers in text, and does not say how many it made."""

from __future__ import annotations

from openai_frontend.models.text import Tokenizer

MAX_TAIL = 128  # characters that are tokenized again with each new piece


class TextCount:
    """A running count, with bounded work for each piece of text.

    A piece can end in the middle of a token, so the text's tail is counted again with the next piece.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pieces: list[str] = []
        self._tail = ""
        self._tokens_before_tail = 0

    def add(self, text: str) -> int:
        """The count so far, with this piece."""
        self._pieces.append(text)
        self._tail += text
        tokens = self._tokens_before_tail + self._count(self._tail)
        if len(self._tail) > MAX_TAIL:
            # Tokenizers split before a space, so the last word is a safe place to start counting again.
            window = self._tail[-MAX_TAIL // 2 :]
            self._tail = window[max(0, window.rfind(" ")) :]
            self._tokens_before_tail = tokens - self._count(self._tail)
        return tokens

    def ids(self) -> list[int]:
        """The exact tokens of the whole text."""
        return self._tokenizer.encode("".join(self._pieces), False)

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, False))
