"""Turns a stream of token ids into text, in whole characters, with constant work for each token."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import Protocol

from openai_frontend.models.text.token_table import TokenTable

_CONTEXT = 4  # tokens; enough to hold any character
_MOST_PENDING = 2 * _CONTEXT  # After this many tokens, an unfinished character is taken as invalid.


class Detokenizer(Protocol):
    def feed(self, ids: list[int]) -> str:
        """The text that these ids complete."""

    def flush(self) -> str:
        """What is still held back at the end: U+FFFD for a character that was never finished."""


class TableDetokenizer:
    """For vocabularies in which a token means the same bytes wherever it stands, which is nearly all."""

    __slots__ = ("_at_boundary", "_at_start", "_hidden", "_pending", "_texts", "_token_bytes")

    def __init__(self, table: TokenTable, context_ids: Sequence[int], hidden: frozenset[int]) -> None:
        self._texts = table.texts
        self._token_bytes = table.token_bytes
        self._hidden = hidden
        # Whether a leading space is still to be dropped, as SentencePiece does at the start of a text.
        self._at_start = table.drops_first_space and not context_ids
        context = b"".join(map(self._token_bytes, context_ids[-_CONTEXT:]))
        _, used = utf_8_decode(context, "replace", False)
        self._pending = context[used:]  # the bytes of an unfinished character
        # Whether the next token's text can be sent as it is, which is the fast path.
        self._at_boundary = not (self._at_start or self._pending)

    def feed(self, ids: list[int]) -> str:
        if self._at_boundary and len(ids) == 1:
            token_id = ids[0]
            text = self._texts.get(token_id)
            if text is not None and token_id not in self._hidden:
                return text

        shown = [self._token_bytes(token_id) for token_id in ids if token_id not in self._hidden]
        data = self._pending + b"".join(shown)
        if self._at_start and data:
            data = data.removeprefix(b" ")
            self._at_start = False
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        self._at_boundary = not (self._at_start or self._pending)
        return text

    def flush(self) -> str:
        text = self._pending.decode(errors="replace")
        self._pending = b""
        return text


class WindowDetokenizer:
    """For other vocabularies. It decodes each token with the few before it, and takes the new text."""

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
                if not unfinished or len(self._pending) >= _MOST_PENDING:
                    parts.append(self.flush())
        return "".join(parts)

    def flush(self) -> str:
        sent_text = self._decode(self._sent)
        text = self._decode(self._sent + self._pending)[len(sent_text) :]
        if self._pending:
            self._sent = self._pending
            self._pending = []
        return text.encode(errors="replace").decode()  # Some decoders leave lone surrogates.
