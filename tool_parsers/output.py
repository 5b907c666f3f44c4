"""Where the parser writes: gathers events, and drops the whitespace that only frames markers."""

from itertools import groupby

from tool_parsers.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text


class Prose:
    """The answer or the reasoning. Whitespace at its end is held until it is known not to frame a marker."""

    __slots__ = ("_after_marker", "_events", "_held", "_kind", "started")

    def __init__(self, kind: type[Text] | type[Reasoning], events: list[Event]) -> None:
        self._kind = kind
        self._events = events
        self._held: list[str] = []
        self._after_marker = False
        self.started = False

    def write(self, text: str) -> None:
        body = text.rstrip()
        space = text[len(body) :]
        if body:
            if self._held or self._after_marker:
                body = self._resume(body)
            self.started = True
            self._events.append(self._kind(body))
        if space:
            self._held.append(space)

    def marker(self) -> None:
        self._held.clear()
        self._after_marker = True

    def flush(self) -> None:
        if self._held and not self._after_marker:
            self._events.append(self._kind("".join(self._held)))
        self._held.clear()

    def _resume(self, body: str) -> str:
        text = "".join(self._held) + body
        self._held.clear()
        if not self._after_marker:
            return text
        self._after_marker = False
        words = text.lstrip()
        _, newline, indent = text[: len(text) - len(words)].rpartition("\n")
        return ("\n" if self.started else "") + (indent if newline else "") + words


class Output:
    __slots__ = ("calls", "calls_complete", "events", "reasoning", "reasoning_spans", "text")

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.text = Prose(Text, self.events)
        self.reasoning = Prose(Reasoning, self.events)
        self.reasoning_spans: list[tuple[int, int]] = []
        self.calls = 0  # that have ended, so also the index of the open one
        self.calls_complete = True

    def start_call(self, name: str, call_id: str | None = None) -> None:
        self.text.marker()
        self.events.append(CallStart(self.calls, name, call_id))

    def arguments(self, text: str) -> None:
        if text:
            self.events.append(Arguments(self.calls, text))

    def end_call(self, complete: bool) -> None:
        self.events.append(CallEnd(self.calls))
        self.calls += 1
        self.calls_complete &= complete

    def adopt(self, events: list[Event]) -> None:
        """Add the whole calls that another parser found."""
        for event in events:
            if isinstance(event, CallStart):
                self.start_call(event.name, event.id)
            elif isinstance(event, Arguments):
                self.arguments(event.text)
            else:
                self.end_call(True)

    def take(self) -> list[Event]:
        events = merged(self.events) if len(self.events) > 1 else self.events.copy()
        self.events.clear()
        return events


def merged(events: list[Event]) -> list[Event]:
    """The events, with neighbouring pieces of one text joined."""
    result: list[Event] = []
    for _, group in groupby(events, type):
        run = list(group)
        first = run[0]
        text = "".join([event.text for event in run if not isinstance(event, CallStart | CallEnd)])
        if isinstance(first, CallStart | CallEnd):
            result += run
        else:
            result.append(Arguments(first.index, text) if isinstance(first, Arguments) else type(first)(text))
    return result
