"""Reads calls in any format, by following its description.

Until a call is certain, what is read is recorded; if it turns out to be no call, that text is the answer.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tool_parsers import schemas
from tool_parsers.formats import Envelope, Format, Keywords, Object, Pairs, Pieces, Slot, is_marker, literals
from tool_parsers.literals import KEYWORD, Literal, whole_value
from tool_parsers.output import ParsedOutput
from tool_parsers.pairs import PairsReader
from tool_parsers.reader import Reader, Waits, irregular
from tool_parsers.tools import Tool

NAME = re.compile(r"""[^\s<>\[\]{}()"'`,;=]*""")
_ARGUMENT_KEYS = ("arguments", "parameters")
ENVELOPE_KEYS = ("name", *_ARGUMENT_KEYS, "id", "type")
_ENVELOPE_KEY_SPELLINGS = tuple(f"{quote}{key}{quote}" for quote in "\"'" for key in ENVELOPE_KEYS)


@dataclass(slots=True)
class _PendingCall:
    name: str = ""
    id: str | None = None
    arguments: str | None = None  # when they came before the name, or inside a string
    started: bool = False


class CallReader:
    def __init__(self, reader: Reader, output: ParsedOutput, tools: Sequence[Tool]) -> None:
        self._reader = reader
        self._output = output
        self.tools = {tool.name: tool for tool in tools}
        self._irregular_names = irregular(self.tools, NAME)
        self.owed: set[str] = set()  # closing markers that did not come where they should, and still may

    def read(self, forms: Sequence[Format]) -> Waits[None]:
        """Read what starts with these forms' common trigger: a group of calls, or else some text."""
        reader = self._reader
        form = yield from self._choose(forms)
        head = form.opening + form.head
        reader.record()
        while (yield from self._call(form, head)):
            if literals(form.tail) and (yield from reader.ahead("}", literals(form.tail)[0])):
                yield from self._expect(("}",))
            yield from self._close(form.tail)
            if not (form.closing or form.separator.strip()):
                return
            yield from self._expect((form.separator.strip(),))
            if form.closing and (yield from reader.ahead(literals(form.closing)[0], or_end=True)):
                yield from self._close(form.closing)
                return
            self.owed.update(piece for other in forms for piece in other.closing if is_marker(piece))
            head = form.head
            reader.record()
        self._output.text.write(reader.recorded())

    def name(self) -> Waits[str]:
        """Read a name, with the `functions.` that some formats put before it."""
        reader = self._reader
        name = yield from reader.take(*self._irregular_names)
        if not name and self._irregular_names and (name := (yield from reader.take("functions."))):
            name += yield from reader.take(*self._irregular_names)
        return name + (yield from reader.span(NAME))

    def literal_arguments(self, form: Format, keys: tuple[str, ...] = ()) -> Waits[bool]:
        """Stream the open call's arguments and end it. Returns whether the model finished them."""
        raw_quote = form.body.raw_quote if isinstance(form.body, Object) else ""
        python = isinstance(form.body, Keywords)
        literal = Literal(self._reader, self._output.arguments, literals(form.tail), raw_quote, python, keys)
        yield from literal.read()
        self._output.end_call(literal.whole)
        self._output.text.write(literal.leftover)
        return literal.whole

    def _choose(self, forms: Sequence[Format]) -> Waits[Format]:
        """Forms that share a trigger differ in the piece after it; the last one takes whatever is left."""
        for form in forms[:-1]:
            start = [piece for piece in form.opening + form.head if piece != "\n"][:2]
            if len(literals(start)) == 2 and (yield from self._reader.ahead(*literals(start))):
                return form
        return forms[-1]

    def _expect(self, pieces: Sequence[str]) -> Waits[bool]:
        for piece in literals(pieces):
            yield from self._reader.space()
            if not (yield from self._reader.take(piece)):
                return False
        return True

    def _close(self, pieces: Sequence[str]) -> Waits[None]:
        for piece in literals(pieces):
            if (yield from self._reader.ahead(piece)):
                yield from self._expect((piece,))
                self.owed.discard(piece)
            elif (yield from self._reader.ahead(piece, or_end=True)):
                self._output.text.write((yield from self._reader.space()))
                self._reader.drop_cut(piece)
            elif is_marker(piece):
                self.owed.add(piece)

    def _accepts(self, form: Format, name: str) -> bool:
        if name in self.tools:
            return True
        return bool(name) and (not form.ambiguous or (self._output.calls > 0 and bool(form.opening)))

    def _start(self, call: _PendingCall) -> None:
        self._reader.recorded()
        self._output.start_call(call.name, call.id)
        call.started = True

    def _call(self, form: Format, head: Pieces) -> Waits[bool]:
        """Read one call, up to its tail. False if there is none."""
        call = _PendingCall()
        if not (yield from self._head(form, head, call)):
            return False
        yield from self._reader.space()
        if isinstance(form.body, Envelope):
            yield from self._envelope(form, call)
        elif self._accepts(form, call.name):
            yield from self._body(form, call)
        return call.started

    def _head(self, form: Format, head: Pieces, call: _PendingCall) -> Waits[bool]:
        reader = self._reader
        for piece in head:
            if isinstance(piece, str):
                if not (yield from self._expect((piece,))):
                    # After the name, an object is plainly the arguments, whatever was left out before it.
                    return bool(call.name and isinstance(form.body, Object) and (yield from reader.sees("{")))
                continue
            yield from reader.space()
            call.name = yield from self.name()
            if piece is Slot.NUMBERED_NAME and call.name not in self.tools:
                call.id = call.name if re.fullmatch(r"functions\..+:\d+", call.name) else None
                call.name = re.sub(r"^functions\.|:\d+$", "", call.name)
            if form.id_marker and (yield from self._expect((form.id_marker,))):
                call.id = (yield from reader.span(NAME)) or None
        return True

    def _body(self, form: Format, call: _PendingCall) -> Waits[None]:
        reader, output, body = self._reader, self._output, form.body
        tail = literals(form.tail)
        tool = self.tools.get(call.name)
        schema = tool.parameters if tool else None
        if isinstance(body, Keywords):
            keys = irregular(schemas.properties(schema, schema), KEYWORD)
            for start in ((")",), (KEYWORD, "="), *((key, "=") for key in keys)):
                if (yield from reader.ahead("(", *start)):
                    self._start(call)
                    yield from self.literal_arguments(form, keys)
                    break
        elif isinstance(body, Pairs) and (yield from reader.sees(literals(body.head)[0], *tail)):
            self._start(call)
            pairs = PairsReader(reader, output, form, body, schema)
            output.end_call((yield from pairs.read()))
            output.text.write(pairs.leftover)
        elif isinstance(body, Object) and (yield from reader.sees("{")):
            self._start(call)
            listed = schemas.properties(schema, schema) if body.raw_quote else ()
            yield from self.literal_arguments(form, irregular(listed, KEYWORD))
        elif (closed := (yield from reader.sees(*tail or (form.trigger,)))) or (
            tool and not (yield from reader.peek())
        ):
            self._start(call)
            output.arguments("{}")
            output.end_call(bool(closed) or not reader.cut_short)

    def _envelope(self, form: Format, call: _PendingCall) -> Waits[None]:
        reader, output = self._reader, self._output
        if not (yield from reader.take("{")):
            return
        for _ in ENVELOPE_KEYS:
            yield from reader.space()
            key = (yield from reader.take(*_ENVELOPE_KEY_SPELLINGS))[1:-1]
            if not key:
                break
            if not ((yield from self._expect((":",))) and (yield from self._member(form, call, key))):
                if call.started and not reader.cut_here:
                    output.text.write(reader.recorded())
                if call.started:
                    reader.recorded()
                return
            if call.started:
                reader.recorded()
            if not (yield from self._expect((",",))):
                break
            if call.started:
                reader.record()
        if call.started:
            reader.recorded()
            reader.drop_cut(*_ENVELOPE_KEY_SPELLINGS)
        if (yield from self._expect(("}",))) and call.name and not call.started:
            self._whole_call(call)

    def _member(self, form: Format, call: _PendingCall, key: str) -> Waits[bool]:
        """Read the value of one of the envelope's keys. False if the envelope cannot go on."""
        reader = self._reader
        yield from reader.space()
        if call.started and key in ("name", *_ARGUMENT_KEYS):
            return False
        if key in _ARGUMENT_KEYS and call.name and (yield from reader.sees("{")):
            self._start(call)
            return (yield from self.literal_arguments(form))
        parts: list[str] = []
        literal = Literal(reader, parts.append, literals(form.tail))
        yield from literal.read()
        if not literal.whole:
            return False
        value = "".join(parts)
        string = json.loads(value) if value.startswith('"') else None
        if key in _ARGUMENT_KEYS:
            value = value if string is None else whole_value(string.strip() or "{}") or ""
            call.arguments = "{}" if value == "null" else value
            if not call.arguments.startswith("{"):
                return False
        elif key == "name":
            if not (string and self._accepts(form, string)):
                return False
            call.name = string
        elif key == "id":
            call.id = string or None
        if call.name and call.arguments and not call.started:
            self._whole_call(call)
        return True

    def _whole_call(self, call: _PendingCall) -> None:
        self._start(call)
        self._output.arguments(call.arguments or "{}")
        self._output.end_call(True)
