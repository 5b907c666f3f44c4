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
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            # The stop string that is complete first wins, so that the way the text was split cannot matter.
            end, start, self.matched = min(matches)
            cut = end if self._include else start
        else:
            cut = self._start_of_possible_stop(text)
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back and never became a stop string."""
        held, self.held = self.held, ""
        return held

    def _start_of_possible_stop(self, text: str) -> int:
        """Where the longest tail that begins a stop string starts, or the text's length if none does."""
        for start, character in enumerate(text):
            if character in self._first_characters:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
