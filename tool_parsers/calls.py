"""Reads calls in any format, by following its description.

Until a call is certain, what is read is recorded; if it turns out to be no call, that text is the answer.
"""

import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tool_parsers import schemas
from tool_parsers.description import (
    Envelope,
    Format,
    Keywords,
    Object,
    Pairs,
    Pieces,
    Slot,
    is_marker,
    literals,
)
from tool_parsers.literals import KEYWORD, Literal, whole_value
from tool_parsers.output import ParsedOutput
from tool_parsers.pairs import PairsReader
from tool_parsers.reader import Reader, Waits, irregular, word_pattern
from tool_parsers.tools import Tool

_WRAPPER_KEYS = ("arguments", "parameters")  # under which models wrap their arguments once too often
_NUMBERED_NAME = re.compile(r"functions\..+:\d+")
_AROUND_NAME = re.compile(r"^functions\.|:\d+$")


@dataclass(slots=True)
class _PendingCall:
    name: str = ""
    id: str | None = None
    arguments: str | None = None  # when they came before the name, or inside a string
    started: bool = False
    self_closed: bool = False  # as in <invoke name="f"/>, so neither arguments nor a closing tag follow


class CallReader:
    def __init__(self, reader: Reader, output: ParsedOutput, tools: Sequence[Tool]) -> None:
        self._reader = reader
        self._output = output
        self.tools = {tool.name: tool for tool in tools}
        self.owed: set[str] = set()  # closing markers that did not come where they should, and still may
        self._irregular_names: dict[re.Pattern[str], tuple[str, ...]] = {}
        self._properties: dict[str, dict[str, Any]] = {}  # of each tool that has been called

    def read(self, forms: Sequence[Format], lead: str = "", other_parts: Sequence[str] = ()) -> Waits[None]:
        """Read what starts with these forms' common trigger: a group of calls, or else some text.

        `lead` has been read already, and is text too if no call follows. `other_parts` are the openers of
        what may follow a separator in place of another call.
        """
        reader = self._reader
        form = yield from self._choose(forms)
        separator = form.separator.strip()
        closing = literals(form.closing)
        head = form.opening + form.head
        reader.record()
        while (yield from self._call(form, head)):
            lead = ""
            if not (closing or separator):
                return
            yield from self._expect((separator,))
            if closing and (yield from reader.ahead(closing[0], or_end=True)):
                yield from self._close(closing)
                return
            self.owed.update(piece for other in forms for piece in other.closing if is_marker(piece))
            for opener in other_parts:
                if (yield from reader.ahead(opener)):
                    return
            head = form.head
            reader.record()
        self._output.text.write(lead + reader.recorded())

    def name(self, pattern: re.Pattern[str]) -> Waits[str]:
        """Read a name, with the `functions.` that some formats put before it."""
        reader = self._reader
        if pattern not in self._irregular_names:
            self._irregular_names[pattern] = irregular(self.tools, pattern)
        declared = self._irregular_names[pattern]
        name = yield from reader.take(*declared)
        if declared and not name:
            name = yield from reader.take("functions.")
            name += yield from reader.take(*declared)
        return name + (yield from reader.span(pattern))

    def start(self, name: str, call_id: str | None = None) -> None:
        listed = self._listed(name)
        wrapper_keys: tuple[str, ...] = ()
        if listed and not schemas.unlisted(self._schema(name), self._schema(name)):
            wrapper_keys = tuple(key for key in _WRAPPER_KEYS if key not in listed)
        self._output.start_call(name, call_id, wrapper_keys)

    def literal_arguments(self, form: Format, name: str) -> Waits[bool]:
        """Stream the open call's arguments and end it. Returns whether the model finished them."""
        raw_quote = form.body.raw_quote if isinstance(form.body, Object) else ""
        python = isinstance(form.body, Keywords)
        keys: tuple[str, ...] = ()
        if raw_quote or python:
            keys = irregular(self._listed(name), KEYWORD)
        types_of = partial(self._types, name)
        enders = literals(form.tail)
        literal = Literal(self._reader, self._output.arguments, enders, raw_quote, python, keys, types_of)
        yield from literal.read()
        self._output.end_call(literal.whole)
        self._output.text.write(literal.leftover)
        return literal.whole

    def _schema(self, name: str) -> Any:
        tool = self.tools.get(name)
        return tool.parameters if tool else None

    def _listed(self, name: str) -> dict[str, Any]:
        schema = self._schema(name)
        if not schema:
            return {}
        if name not in self._properties:
            self._properties[name] = schemas.properties(schema, schema)
        return self._properties[name]

    def _types(self, name: str, key: str) -> frozenset[str]:
        return schemas.types(self._listed(name).get(key), self._schema(name))

    def _choose(self, forms: Sequence[Format]) -> Waits[Format]:
        """Forms that share a trigger differ in the piece after it; the last one takes whatever is left."""
        for form in forms[:-1]:
            pieces = [piece for piece in form.opening + form.head if piece != "\n"]
            start = literals(pieces[:2])
            if len(start) == 2 and (yield from self._reader.ahead(*start)):
                return form
        return forms[-1]

    def _expect(self, pieces: Sequence[str]) -> Waits[bool]:
        for piece in literals(pieces):
            yield from self._reader.space()
            if not (yield from self._reader.take(piece)):
                return False
        return True

    def _close(self, pieces: Sequence[str]) -> Waits[None]:
        """Read closing pieces. Any of them may be missing."""
        for piece in pieces:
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
        if not name:
            return False
        follows_a_call_in_its_group = self._output.calls > 0 and bool(form.opening)
        return not form.ambiguous or follows_a_call_in_its_group

    def _start(self, call: _PendingCall) -> None:
        self._reader.recorded()
        self.start(call.name, call.id)
        call.started = True

    def _whole_call(self, call: _PendingCall, complete: bool = True) -> None:
        self._start(call)
        self._output.arguments(call.arguments or "{}")
        self._output.end_call(complete)

    def _call(self, form: Format, head: Pieces) -> Waits[bool]:
        """Read one call with its tail. False if there is none."""
        call = _PendingCall()
        if not (yield from self._head(form, head, call)):
            return False
        yield from self._reader.space()
        if isinstance(form.body, Envelope):
            yield from self._envelope(form, form.body, call)
        elif self._accepts(form, call.name):
            yield from self._body(form, call)
        if not call.started:
            return False

        tail = literals(form.tail)
        if call.self_closed:
            tail = tail[1:]
        if tail and (yield from self._reader.ahead("}", *tail)):
            yield from self._expect(("}",))  # one brace too many
        yield from self._close(tail)
        return True

    def _head(self, form: Format, head: Pieces, call: _PendingCall) -> Waits[bool]:
        reader = self._reader
        for position, piece in enumerate(head):
            if isinstance(piece, Slot):
                yield from reader.space()
                yield from self._slot(form, piece, _pattern_before(head[position + 1 :], form), call)
            elif not (yield from self._expect((piece,))):
                if call.name:
                    return (yield from self._slip_after_name(form, piece, call))
                if position == 0 or not (yield from self._without_its_word(piece)):
                    return False
        return True

    def _slot(self, form: Format, slot: Slot, pattern: re.Pattern[str], call: _PendingCall) -> Waits[None]:
        reader = self._reader
        if slot in (Slot.ID, Slot.INDEX):
            word = yield from reader.span(pattern)
            if slot is Slot.ID:
                call.id = word or None
            return
        call.name = yield from self.name(pattern)
        if slot is Slot.NUMBERED_NAME and call.name not in self.tools:
            if _NUMBERED_NAME.fullmatch(call.name):
                call.id = call.name
            call.name = _AROUND_NAME.sub("", call.name)
        if form.id_marker and (yield from self._expect((form.id_marker,))):
            call.id = (yield from reader.span(pattern)) or None

    def _without_its_word(self, piece: str) -> Waits[bool]:
        """Read a piece such as `call:` of which the model left out the word."""
        rest = piece.lstrip(string.ascii_letters)
        if rest == piece or is_marker(piece):
            return False
        return (yield from self._expect((rest,)))

    def _slip_after_name(self, form: Format, missing: str, call: _PendingCall) -> Waits[bool]:
        """Whether this is plainly a call, although a piece is missing after its name."""
        reader = self._reader
        if isinstance(form.body, Object):
            return bool((yield from reader.sees("{")))
        if isinstance(form.body, Pairs) and missing.endswith(">"):
            start = missing.removesuffix(">")
            call.self_closed = bool((yield from reader.take(start + "/>", start + " />")))
        return call.self_closed

    def _body(self, form: Format, call: _PendingCall) -> Waits[None]:
        reader, output, body = self._reader, self._output, form.body
        if call.self_closed:
            self._whole_call(call)
        elif isinstance(body, Keywords):
            if (yield from self._keywords_follow(call.name)):
                self._start(call)
                yield from self.literal_arguments(form, call.name)
        elif isinstance(body, Pairs) and (yield from reader.sees(body.opener, *form.enders)):
            self._start(call)
            pairs = PairsReader(reader, output, form, body, self._schema(call.name))
            output.end_call((yield from pairs.read()))
            output.text.write(pairs.leftover)
        elif (yield from reader.sees("{")):  # Models that should write tags slip into JSON too.
            self._start(call)
            yield from self.literal_arguments(form, call.name)
        elif (yield from reader.sees(*form.enders)):
            self._whole_call(call)
        elif call.name in self.tools and not (yield from reader.peek()):
            self._whole_call(call, complete=not reader.cut_short)

    def _keywords_follow(self, name: str) -> Waits[bool]:
        reader = self._reader
        if (yield from reader.ahead("(", ")")):
            return True
        keys: list[str | re.Pattern[str]] = [KEYWORD, *irregular(self._listed(name), KEYWORD)]
        for key in keys:
            if (yield from reader.ahead("(", key, "=")):
                return True
        return False

    def _envelope(self, form: Format, envelope: Envelope, call: _PendingCall) -> Waits[None]:
        """Once the call has started, only a broken member is recorded, to come back as text."""
        reader = self._reader
        if call.name and not self._accepts(form, call.name):
            return
        if not (yield from reader.take("{")):
            return
        for _ in envelope.roles:
            yield from reader.space()
            key = yield from reader.take(*envelope.quoted_keys)
            if not key:
                break
            has_colon = yield from self._expect((":",))
            goes_on = has_colon and (yield from self._member(form, call, envelope.roles[key[1:-1]]))
            if call.started:
                member = reader.recorded()
                if not goes_on and not reader.cut_here:
                    self._output.text.write(member)
            if not goes_on:
                return
            if not (yield from self._expect((",",))):
                break
            if call.started:
                reader.record()
        if call.started:
            reader.recorded()
            reader.drop_cut(*envelope.quoted_keys)
        closed = yield from self._expect(("}",))
        if closed and call.name and not call.started:
            self._whole_call(call)

    def _member(self, form: Format, call: _PendingCall, role: str) -> Waits[bool]:
        """Read the value of one of the envelope's keys. False if the envelope cannot go on."""
        reader = self._reader
        yield from reader.space()
        if call.started and role in ("name", "arguments"):
            return False
        if role == "arguments" and call.name and (yield from reader.sees("{")):
            self._start(call)
            return (yield from self.literal_arguments(form, call.name))

        parts: list[str] = []
        literal = Literal(reader, parts.append, literals(form.tail))
        yield from literal.read()
        if not literal.whole:
            return False
        value = "".join(parts)
        text = json.loads(value) if value.startswith('"') else None
        if role == "arguments":
            call.arguments = _as_arguments(value, text)
            if call.arguments is None:
                return False
        elif role == "name":
            if not (text and self._accepts(form, text)):
                return False
            call.name = text
        elif role == "id":
            call.id = text or None
        if call.name and call.arguments and not call.started:
            self._whole_call(call)
        return True


def _as_arguments(value: str, text: str | None) -> str | None:
    """An envelope's arguments as an object, or None. `text` is what the value holds, if it is a string."""
    if text is not None:
        value = whole_value(text.strip() or "{}") or ""
    if value == "null":
        return "{}"
    return value if value.startswith("{") else None


def _pattern_before(rest: Pieces, form: Format) -> re.Pattern[str]:
    """The pattern of a slot in a call's head. It stops where the next piece begins, whatever that is."""
    followers: Sequence[str] = literals(rest[:1])
    if not rest:
        followers = form.enders
        if isinstance(form.body, Pairs):
            followers += (form.body.opener,)
    return word_pattern("".join(follower[0] for follower in followers))
