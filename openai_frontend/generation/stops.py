"""Stop strings, matched on text as it arrives."""

from __future__ import annotations

from collections.abc import Sequence


class StopMatcher:
    """Passes text through, holding back only what could still become a stop string."""

    __slots__ = ("_first_characters", "_include", "_stops", "held", "matched")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops = stops
        self._include = include
        self._first_characters = frozenset(stop[0] for stop in stops)
        self.held = ""  # after a match: the text that was cut off
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """The text that is safe to send now. Feed nothing more once `matched` is set."""
        if not self.held and self._first_characters.isdisjoint(text):
            return text
        text = self.held + text
        # The stop that is complete first wins, so that the way the text was split cannot matter.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start, self.matched = min(matches)
            cut = end if self._include else start
        else:
            cut = next((at for at in range(len(text)) if self._begins_a_stop(text, at)), len(text))
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back and never became a stop string."""
        held, self.held = self.held, ""
        return held

    def _begins_a_stop(self, text: str, at: int) -> bool:
        if text[at] not in self._first_characters:
            return False
        tail = text[at:]
        return any(stop.startswith(tail) for stop in self._stops)
