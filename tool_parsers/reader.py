"""Text that arrives in pieces, read as if it were all there.

The parser is ordinary top-down code written as generators. Each method here suspends it until the answer
can no longer depend on text to come, which is why no split of the output can change the events. Nothing is
ever put back, and looking ahead is bounded, so the work is linear.
"""

import re
import sys
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], None]
Search = Callable[..., re.Match[str] | None]

SPACE = re.compile(r"[ \t\r\n]*")
MAX_WORD = 512  # characters in a name, a bare key or a number
MAX_GAP = 64  # whitespace that looking ahead sees past


@lru_cache(maxsize=256)
def _marker_search(markers: tuple[str, ...]) -> Search:
    """Finds where a marker may begin, going by two characters. Surrogates too must not take the fast path."""
    first = re.escape("".join(marker[0] for marker in markers))
    second = re.escape("".join(marker[1:2] for marker in markers))
    alone = re.escape("".join(marker for marker in markers if len(marker) == 1))
    surrogates = "\ud800-\udfff"
    return re.compile(
        rf"[{first}{surrogates}](?:(?<=[{alone}{surrogates}])|[{second}{surrogates}]|\Z)"
    ).search


@lru_cache(maxsize=256)
def word_pattern(also_stops_at: str = "") -> re.Pattern[str]:
    """A name or an id, which ends at whitespace, at a bracket, at a quote or at one of these characters."""
    stops = re.escape("<>[]{}()\"'`,;=" + also_stops_at)
    return re.compile(rf"[^\s{stops}]*")


def irregular(words: Iterable[str], usual: re.Pattern[str]) -> tuple[str, ...]:
    """The names or keys that do not match the `usual` pattern, longest first. They are matched as text."""
    found = (word for word in words if len(word) <= MAX_WORD and not usual.fullmatch(word))
    return tuple(sorted(found, key=len, reverse=True))


class Reader:
    __slots__ = ("_at", "_buffer", "_tape", "cut_short", "ended", "fast", "offset")

    def __init__(self) -> None:
        self._buffer = ""
        self._at = 0
        self._tape: list[str] | None = None
        self.offset = 0  # how many characters have been read
        self.ended = False
        self.cut_short = False
        # While set, text in which the search finds nothing may go straight to the sink.
        self.fast: tuple[Search, Sink] | None = None

    def add(self, text: str) -> None:
        self._buffer = self._buffer[self._at :] + text
        self._at = 0

    @property
    def cut_here(self) -> bool:
        """Whether the output was cut short, and all of it has been read."""
        return self.cut_short and self._at == len(self._buffer)

    def record(self) -> None:
        """Keep what is read from here on, in case it turns out to be no call."""
        self._tape = []

    def recorded(self) -> str:
        """Stop recording, and return what was read meanwhile."""
        text = "".join(self._tape or ())
        self._tape = None
        return text

    def advance(self, count: int) -> str:
        text = self._buffer[self._at : self._at + count]
        self._at += len(text)
        self.offset += len(text)
        if self._tape is not None:
            self._tape.append(text)
        return text

    def peek(self, count: int = 1) -> Waits[str]:
        """The next characters; fewer only at the end."""
        while len(self._buffer) - self._at < count and not self.ended:
            yield
        return self._buffer[self._at : self._at + count]

    def sees(self, *options: str, skip: int = 0) -> Waits[str]:
        """The first of the options that comes next, or ""."""
        for option in options:
            while True:
                start = self._at + skip
                if self._buffer.startswith(option, start):
                    return option
                if self.ended or not option.startswith(self._buffer[start : start + len(option)]):
                    break
                yield
        return ""

    def take(self, *options: str) -> Waits[str]:
        """Read the first of the options that comes next, or nothing."""
        option = yield from self.sees(*options)
        return self.advance(len(option))

    def span(self, run: re.Pattern[str], limit: int = MAX_WORD) -> Waits[str]:
        """Read a run of one class of characters."""
        parts = []
        while True:
            parts.append(self.advance(self._length(run, 0, limit)))
            limit -= len(parts[-1])
            if self._at < len(self._buffer) or self.ended or not limit:
                return "".join(parts)
            yield

    def space(self) -> Waits[str]:
        return self.span(SPACE, sys.maxsize // 2)

    def ahead(
        self, *pieces: str | re.Pattern[str], then_end: bool = False, or_end: bool = False
    ) -> Waits[bool]:
        """Whether these come next, with any whitespace between. Reads nothing.

        `then_end`: nothing may follow them. `or_end`: the output may also end partway through them.
        """
        skip = 0
        for piece in pieces:
            skip += yield from self._measure(SPACE, skip, MAX_GAP)
            if isinstance(piece, str):
                length = len((yield from self.sees(piece, skip=skip)))
            else:
                length = yield from self._measure(piece, skip, MAX_WORD)
            if not length:
                return or_end and isinstance(piece, str) and self._ends_in(piece, skip)
            skip += length
        if then_end:
            skip += yield from self._measure(SPACE, skip, MAX_GAP)
            return len((yield from self.peek(skip + 1))) == skip
        return True

    def drop_cut(self, *options: str) -> bool:
        """Discard half of an expected marker, where the output was cut in it."""
        cut = self.cut_short and any(self._ends_in(option, 0) for option in options)
        if cut:
            self.offset += len(self._buffer) - self._at
            self._at = len(self._buffer)
        return cut

    def until(self, markers: tuple[str, ...], sink: Sink, expected: bool = False) -> Waits[str]:
        """Pass text to the sink up to one of the markers, which is returned unread; "" at the end.

        `expected`: one of them has to come, so half of one where the output was cut is not text.
        """
        search = _marker_search(markers)
        while True:
            found = search(self._buffer, self._at)
            plain_end = found.start() if found else len(self._buffer)
            if plain_end > self._at:
                sink(self.advance(plain_end - self._at))
            if found:
                marker = yield from self.sees(*markers)
                if marker:
                    return marker
                if not (expected and self.drop_cut(*markers)):
                    sink(self.advance(1))
            elif self.ended:
                return ""
            else:
                if self._tape is None:
                    self.fast = (search, sink)
                yield
                self.fast = None

    def _ends_in(self, piece: str, skip: int) -> bool:
        """Whether all that is left of the output is the beginning of the piece."""
        start = self._at + skip
        return self.ended and piece.startswith(self._buffer[start : start + len(piece) + 1])

    def _length(self, run: re.Pattern[str], skip: int, limit: int) -> int:
        """The length of the run in what has arrived so far."""
        start = self._at + skip
        found = run.match(self._buffer, start, start + limit)
        return found.end() - start if found else 0

    def _measure(self, run: re.Pattern[str], skip: int, limit: int) -> Waits[int]:
        """The length of the run, once more text can no longer add to it."""
        while True:
            length = self._length(run, skip, limit)
            if self._at + skip + length < len(self._buffer) or self.ended or length == limit:
                return length
            yield
