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
def _searches(markers: tuple[str, ...]) -> Search:
    """Finds a character that may begin a marker, or a surrogate, which must not take the fast path."""
    return re.compile(f"[{re.escape(''.join(marker[0] for marker in markers))}\ud800-\udfff]").search


def unusual(words: Iterable[str], usual: re.Pattern[str]) -> tuple[str, ...]:
    """The declared words that reading a `usual` run would cut short, longest first, to be matched as text."""
    found = (word for word in words if len(word) <= MAX_WORD and not usual.fullmatch(word))
    return tuple(sorted(found, key=len, reverse=True))


class Reader:
    __slots__ = ("_at", "_buffer", "_tape", "cut_short", "ended", "fast", "fed")

    def __init__(self) -> None:
        self._buffer = ""
        self._at = 0
        self._tape: list[str] | None = None
        self.fed = 0
        self.ended = False
        self.cut_short = False
        # While set, text in which the search finds nothing may go straight to the sink.
        self.fast: tuple[Search, Sink] | None = None

    def add(self, text: str) -> None:
        self._buffer = self._buffer[self._at :] + text
        self._at = 0
        self.fed += len(text)

    @property
    def offset(self) -> int:
        """How many characters have been read."""
        return self.fed - len(self._buffer) + self._at

    @property
    def cut_here(self) -> bool:
        return self.cut_short and self._at == len(self._buffer)

    def record(self) -> None:
        """Keep what is read from here on, in case it turns out to be no call."""
        self._tape = []

    def recorded(self) -> str:
        """Stop recording."""
        tape, self._tape = self._tape, None
        return "".join(tape or ())

    def advance(self, count: int) -> str:
        text = self._buffer[self._at : self._at + count]
        self._at += len(text)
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
            while not self._buffer.startswith(option, start := self._at + skip):
                if self.ended or not option.startswith(self._buffer[start : start + len(option)]):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Waits[str]:
        return self.advance(len((yield from self.sees(*options))))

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
            self._at = len(self._buffer)
        return cut

    def until(self, markers: tuple[str, ...], sink: Sink, expected: bool = False) -> Waits[str]:
        """Pass text to the sink up to one of the markers, which is returned unread; "" at the end.

        `expected`: one of them has to come, so half of one where the output was cut is not text.
        """
        search = _searches(markers)
        while True:
            found = search(self._buffer, self._at)
            if length := (found.start() if found else len(self._buffer)) - self._at:
                sink(self.advance(length))
            if found:
                if marker := (yield from self.sees(*markers)):
                    return marker
                if not (expected and self.drop_cut(*markers)):
                    sink(self.advance(1))
            elif self.ended:
                return ""
            else:
                self.fast = (search, sink) if self._tape is None else None
                yield
                self.fast = None

    def _ends_in(self, piece: str, skip: int) -> bool:
        start = self._at + skip
        return self.ended and piece.startswith(self._buffer[start : start + len(piece) + 1])

    def _length(self, run: re.Pattern[str], skip: int, limit: int) -> int:
        start = self._at + skip
        found = run.match(self._buffer, start, start + limit)
        return found.end() - start if found else 0

    def _measure(self, run: re.Pattern[str], skip: int, limit: int) -> Waits[int]:
        while True:
            length = self._length(run, skip, limit)
            if self._at + skip + length < len(self._buffer) or self.ended or length == limit:
                return length
            yield
