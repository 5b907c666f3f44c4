"""Which tokens wrote a piece of text. A message lists its own, not those of reasoning or calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from openai_frontend.api.common.output import logprob_entry
from openai_frontend.generation.events import ScoredToken
from openai_frontend.generation.plan import Plan


class TokenTrail:
    """Follows the parser's pieces through the bytes of the tokens, which always arrive first."""

    def __init__(self, plan: Plan) -> None:
        self._tokenizer = plan.model.tokenizer
        self._hidden_ids = plan.hidden_ids
        self._parsed = plan.parsed
        self._markers = [marker.encode() for marker in plan.model.syntax.markers if marker]
        self._tokens: deque[tuple[int, int, ScoredToken]] = deque()  # each with its start and end
        self._passed = 0  # bytes that are behind us
        self._ahead = bytearray()

    def extend(self, tokens: Iterable[ScoredToken]) -> None:
        for token in tokens:
            start = self._passed + len(self._ahead)
            if token.id not in self._hidden_ids:
                self._ahead += self._tokenizer.token_bytes(token.id)
            self._tokens.append((start, self._passed + len(self._ahead), token))

    def skip(self, text: str) -> None:
        """Pass text that is no message's. A call's arguments may have been rewritten, and so not be there."""
        if span := self._find(text.encode()):
            self._advance(span[1])

    def take(self, text: str) -> list[dict[str, Any]]:
        """The logprobs of a message's next piece. A token that spans two pieces goes with the first."""
        everything = (self._passed, self._passed + len(self._ahead))
        start, end = (self._parsed and self._find(text.encode())) or everything
        passed = self._advance(end)
        return [logprob_entry(token, self._tokenizer) for _, last, token in passed if last > start]

    def _find(self, wanted: bytes) -> tuple[int, int] | None:
        at = self._ahead.find(wanted)
        if at > 0:  # A short piece may also occur inside the marker before it.
            blanked = self._ahead
            for marker in self._markers:
                blanked = blanked.replace(marker, b"\xff" * len(marker))
            at = max(at, blanked.find(wanted))
        return None if at < 0 else (self._passed + at, self._passed + at + len(wanted))

    def _advance(self, end: int) -> list[tuple[int, int, ScoredToken]]:
        del self._ahead[: end - self._passed]
        self._passed = end
        passed = []
        while self._tokens and self._tokens[0][0] < end:
            passed.append(self._tokens.popleft())
        return passed
