"""Turns a stream of token ids into text, in whole characters, with constant work for each token."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import Protocol

from openai_frontend.models.text.token_table import TokenTable

_CONTEXT = 4  # tokens; enough to hold any character


class Detokenizer(Protocol):
    def feed(self, ids: list[int]) -> str:
        """The text that these ids complete."""

    def flush(self) -> str:
        """What is still held back at the end: U+FFFD for a character that was never finished."""


class TableDetokenizer:
    """For vocabularies in which a token means the same bytes wherever it stands, which is nearly all."""

    __slots__ = ("_at_start", "_hidden", "_is_clear", "_pending", "_texts", "_token_bytes")

    def __init__(self, table: TokenTable, context_ids: Sequence[int], hidden: frozenset[int]) -> None:
        self._texts = table.texts
        self._token_bytes = table.token_bytes
        self._hidden = hidden
        self._at_start = table.drops_first_space and not context_ids
        context = b"".join(map(self._token_bytes, context_ids[-_CONTEXT:]))
        self._pending = context[utf_8_decode(context, "replace", False)[1] :]
        self._is_clear = not (self._at_start or self._pending)

    def feed(self, ids: list[int]) -> str:
        if self._is_clear and len(ids) == 1:
            token_id = ids[0]
            text = self._texts.get(token_id)
            if text is not None and token_id not in self._hidden:
                return text
        token_bytes, hidden = self._token_bytes, self._hidden
        data = self._pending + b"".join([token_bytes(each) for each in ids if each not in hidden])
        if self._at_start and data:
            data, self._at_start = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        self._is_clear = not (self._at_start or self._pending)
        return text

    def flush(self) -> str:
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")


class WindowDetokenizer:
    """For the rest: decodes each token after the few before it, and takes what that added."""

    def __init__(self, table: TokenTable, context_ids: Sequence[int], hidden: frozenset[int]) -> None:
        self._decode = table.decode
        self._hidden = hidden
        self._sent = list(context_ids[-_CONTEXT:])
        self._pending: list[int] = []

    def feed(self, ids: list[int]) -> str:
        parts = []
        for token_id in ids:
            if token_id not in self._hidden:
                self._pending.append(token_id)
                unfinished = self._decode(self._sent + self._pending).endswith("\ufffd")
                if not unfinished or len(self._pending) >= 2 * _CONTEXT:
                    parts.append(self.flush())
        return "".join(parts)

    def flush(self) -> str:
        window = self._sent + self._pending
        text = self._decode(window)[len(self._decode(self._sent)) :]
        self._sent, self._pending = self._pending or self._sent, []
        return text.encode(errors="replace").decode()
