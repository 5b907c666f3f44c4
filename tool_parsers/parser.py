"""The parser of one output: fed text, then finished. It splits off reasoning and finds where calls begin."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tool_parsers.calls import CallReader
from tool_parsers.events import Event, Text
from tool_parsers.formats import Format, ReasoningMarkers, is_marker
from tool_parsers.harmony import HarmonyReader
from tool_parsers.output import ParsedOutput
from tool_parsers.reader import Reader, Waits
from tool_parsers.syntax import Syntax
from tool_parsers.tools import Tool

_SURROGATE = re.compile("[\ud800-\udfff]")


def needs_parser(syntax: Syntax, tools: Sequence[Tool]) -> bool:
    """False when the output can only be plain text."""
    return bool(tools) or syntax.reasons or syntax.family.channels


class OutputParser:
    """Turns a model's output into events, which do not depend on how the output is split."""

    __slots__ = ("_output", "_reader", "_steps")

    def __init__(self, syntax: Syntax, tools: Sequence[Tool], prompt_tail: str) -> None:
        self._reader = reader = Reader()
        self._output = output = ParsedOutput(reader)
        calls = CallReader(reader, output, tools)
        if syntax.family.channels:
            self._steps = HarmonyReader(reader, output, calls, syntax.reasons).read(prompt_tail)
        else:
            self._steps = _Turn(reader, output, calls, syntax).read(prompt_tail)

    @property
    def reasoning_spans(self) -> list[tuple[int, int]]:
        """The [start, end) offsets in all text fed that were reasoning, markers included."""
        return self._output.reasoning_spans

    @property
    def calls_complete(self) -> bool:
        """False when a call had to be closed for the model."""
        return self._output.calls_complete

    def feed(self, text: str) -> list[Event]:
        reader = self._reader
        fast = reader.fast
        if fast is not None and text and fast[0](text) is None:
            reader.offset += len(text)
            fast[1](text)
        else:
            reader.add(_SURROGATE.sub("\ufffd", text))
            next(self._steps, None)
        return self._output.take()

    def finish(self, cut_short: bool) -> list[Event]:
        """End the output. `cut_short` says that the model did not choose to stop."""
        self._reader.ended = True
        self._reader.cut_short = cut_short
        next(self._steps, None)
        self._output.reasoning.flush()
        self._output.text.flush()
        return self._output.take()


class _Draft:
    """Text in open reasoning that begins like a call. It is one only if the model stops right after it."""

    def __init__(self, parser: OutputParser, output: ParsedOutput, start: int) -> None:
        self._parser = parser
        self._output = output
        self._text: list[str] = []
        self._events: list[Event] = []
        self.start = start
        self.alive = True

    def write(self, text: str) -> None:
        self._text.append(text)
        if not self.alive or not self._keep(self._parser.feed(text)):
            self.release()

    def release(self) -> None:
        self.alive = False
        self._output.reasoning.write("".join(self._text))
        self._text.clear()

    def commit(self) -> bool:
        if not (self.alive and self._keep(self._parser.finish(False)) and self._parser.calls_complete):
            return False
        self._output.reasoning.marker()
        self._output.adopt(self._events)
        return True

    def _keep(self, events: list[Event]) -> bool:
        self._events += events
        return not any(isinstance(event, Text) for event in events)


class _Turn:
    """Reads a turn in every format but harmony."""

    def __init__(self, reader: Reader, output: ParsedOutput, calls: CallReader, syntax: Syntax) -> None:
        self._reader = reader
        self._output = output
        self._calls = calls
        self._syntax = syntax
        self._forms: dict[str, list[Format]] = {}
        closers: list[str] = []
        for form in syntax.family.forms if calls.tools else ():
            self._forms.setdefault(form.trigger, []).append(form)
            closers += filter(is_marker, form.tail + form.closing)
        self._triggers = tuple(filter(is_marker, self._forms))
        self._stops = tuple(dict.fromkeys((*self._triggers, *closers)))
        if syntax.reasoning and syntax.reasoning.anywhere:
            self._stops += (syntax.reasoning.open,)

    def read(self, prompt_tail: str) -> Waits[None]:
        reader, text, markers = self._reader, self._output.text, self._syntax.reasoning
        if markers and self._syntax.opened_reasoning(prompt_tail):
            yield from self._reasoning(markers)
        # These count only until the answer has begun.
        early = (*self._forms, *((markers.open, markers.close) if markers else ()))
        while True:
            marker = ""
            if early and not text.started:
                text.write((yield from reader.space()))
                marker = yield from reader.sees(*early)
            marker = marker or (yield from reader.until(self._stops, text.write))
            if not marker:
                return
            if marker in self._forms:
                yield from self._calls.read(self._forms[marker])
            elif markers and marker == markers.open:
                yield from self._reasoning(markers)
            elif marker in self._calls.owed or (markers and marker == markers.close):
                self._calls.owed.discard(reader.advance(len(marker)))
                text.marker()
            else:
                text.write(reader.advance(len(marker)))

    def _reasoning(self, markers: ReasoningMarkers) -> Waits[None]:
        reader, output = self._reader, self._output
        start = reader.offset
        output.text.marker()
        output.reasoning.marker()
        output.reasoning.write((yield from reader.space()))
        if (yield from reader.take(markers.open)):
            output.reasoning.marker()
        stops = (markers.close, *self._triggers)
        draft = None
        while True:
            marker = yield from reader.until(stops, draft.write if draft else output.reasoning.write)
            if marker not in self._triggers:
                break
            if not (draft and draft.alive):
                tools = list(self._calls.tools.values())
                parser = OutputParser(replace(self._syntax, reasoning=None), tools, "")
                draft = _Draft(parser, output, reader.offset)
            draft.write(reader.advance(len(marker)))
        end = reader.offset + len(marker)
        if draft and not marker and not reader.cut_short and draft.commit():
            end = draft.start
        elif draft:
            draft.release()
        if marker:
            reader.advance(len(marker))
            output.reasoning.marker()
        if end > start:
            output.reasoning_spans.append((start, end))
