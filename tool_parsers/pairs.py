"""Rewrites arguments that come as one tag each (the XML-like formats) as JSON, while they are written.

Such a value has no quotes, so its type comes from the tool's schema, and its end from what follows the
closing tag: anywhere else than before another argument or the call's end, that tag is data.
"""

import re
from json.encoder import encode_basestring as quoted
from typing import Any

from tool_parsers import schemas
from tool_parsers.formats import Format, Pairs, Slot, literals
from tool_parsers.literals import Literal, scalar, whole_value
from tool_parsers.output import ParsedOutput
from tool_parsers.reader import MAX_WORD, Reader, Sink, Waits, irregular

_ANY = frozenset(schemas.TYPES)
_KEY = re.compile(r'[^<>"\n]*')
_FLAGS = ("true", "false", "True", "False")
_SCALAR_TYPES = {"true": {"boolean"}, "false": {"boolean"}, "null": {"null"}}
_SCALAR_START = re.compile(r"[-+.\d_eE]*|t(r(ue?)?)?|f(a(l(se?)?)?)?|n(u(ll?)?|o(ne?)?)?", re.IGNORECASE)


class _Value:
    """Raw text that becomes a string unless it spells another allowed type. It streams once it cannot."""

    def __init__(self, types: frozenset[str], nulls: tuple[str, ...], write: Sink) -> None:
        self._types = types
        self._nulls = nulls
        self._write = write
        self._held: list[str] | None = []
        self._start = ""

    def write(self, text: str) -> None:
        if self._held is None:
            self._write(quoted(text)[1:-1])
            return
        self._held.append(text)
        self._start += text[: MAX_WORD - len(self._start)]
        if not self._may_be_other():
            self._write(quoted("".join(self._held))[:-1])
            self._held = None

    def close(self) -> None:
        if self._held is None:
            self._write('"')
        else:
            text = "".join(self._held)
            self._write((self._may_be_other() and self._other(text)) or quoted(text))

    def _may_be_other(self) -> bool:
        if self._types <= {"string", "null"} and "string" in self._types:
            return "null" in self._types and any(null.startswith(self._start) for null in self._nulls)
        start = self._start.strip()
        if "string" not in self._types:
            return True
        if start.startswith(("{", "[")):
            return ("object" if start[0] == "{" else "array") in self._types
        return len(self._start) < MAX_WORD and bool(_SCALAR_START.fullmatch(start))

    def _other(self, text: str) -> str | None:
        word = text.strip()
        value = scalar(word)
        if "string" not in self._types:
            return value or whole_value(word)
        if value is None:
            return whole_value(word)
        exact = text in (value, "True", "False") if value != "null" else text in self._nulls
        numeric = {"number", "integer"} if value.lstrip("-").isdigit() else {"number"}
        return value if exact and self._types & _SCALAR_TYPES.get(value, numeric) else None


class PairsReader:
    """Reads the arguments of one call, up to the call's tail."""

    def __init__(self, reader: Reader, output: ParsedOutput, form: Format, pairs: Pairs, schema: Any) -> None:
        self._reader = reader
        self._output = output
        self._form = form
        self._pairs = pairs
        self._schema = schema
        self._listed = schemas.properties(schema, schema)
        self._irregular_keys = irregular(self._listed, _KEY)
        self._given: set[str] = set()
        self._opener = literals(pairs.head)[0]
        self._tail = literals(form.tail)
        self.leftover = ""

    def read(self) -> Waits[bool]:
        """Returns whether the model finished the arguments."""
        reader, write = self._reader, self._output.arguments
        write("{")
        whole = True
        while whole:
            yield from reader.space()
            if not (yield from reader.sees(self._opener)):
                ends = bool((yield from reader.sees(*self._tail)))
                reader.drop_cut(self._opener, *self._tail)
                whole = ends or not (reader.cut_short or (yield from reader.peek()))
                break
            whole = yield from self._pair()
        write("}")
        return whole

    def _pair(self) -> Waits[bool]:
        reader = self._reader
        reader.record()
        slots = yield from self._head()
        text = reader.recorded()
        if slots is None:
            self.leftover += "" if reader.cut_here else text
            return False
        key = slots[Slot.KEY]
        key = key if key in self._listed else key.strip()
        self._output.arguments(f"{', ' if self._given else ''}{quoted(key)}: ")
        self._given.add(key)
        if Slot.IS_STRING in slots:
            types = _ANY - {"string"} if slots[Slot.IS_STRING] == "false" else frozenset({"string"})
        else:
            schema = self._listed.get(key) or schemas.unlisted(self._schema, self._schema)
            types = schemas.types(schema, self._schema) or _ANY
        yield from reader.take(self._pairs.pad)
        return (yield from self._value(types))

    def _head(self) -> Waits[dict[Slot, str] | None]:
        reader = self._reader
        slots: dict[Slot, str] = {}
        for piece in self._pairs.head:
            if piece is Slot.IS_STRING:
                slots[piece] = (yield from reader.take(*_FLAGS)).lower()
                reader.drop_cut(*_FLAGS)
            elif isinstance(piece, Slot):
                slots[piece] = (yield from reader.take(*self._irregular_keys)) + (
                    yield from reader.span(_KEY)
                )
            elif piece.strip():
                yield from reader.space()
                if not (yield from reader.take(piece)):
                    reader.drop_cut(piece)
                    return None
        return slots

    def _value(self, types: frozenset[str]) -> Waits[bool]:
        reader, write = self._reader, self._output.arguments
        if "string" in types or not ((yield from reader.ahead("{")) or (yield from reader.ahead("["))):
            value = _Value(types, ("null", "None") if self._pairs.pad else ("null",), write)
            whole = yield from self._raw(value.write)
            value.close()
            return whole
        yield from reader.space()
        literal = Literal(reader, write, (self._pairs.close,))
        yield from literal.read()
        rest = [literal.leftover]
        whole = yield from self._raw(rest.append)
        self.leftover += "".join(rest).rstrip()
        if not literal.whole:
            self._output.calls_complete = False
        return whole

    def _raw(self, sink: Sink) -> Waits[bool]:
        """Pass on a value's text, and read its closing tag. False if the output ends first."""
        reader, pad, close = self._reader, self._pairs.pad, self._pairs.close
        stops: tuple[str, ...] = (pad + close, pad + self._tail[0])
        if pad:
            stops += (close, pad + self._opener)
        while stop := (yield from reader.until(stops, sink, expected=True)):
            if stop.endswith(close):
                reader.advance(len(stop))
                if (yield from self._value_may_end()):
                    return True
            elif (yield from self._close_is_missing()):
                return True
            else:
                reader.advance(len(stop))
            sink(stop)
        return False

    def _value_may_end(self) -> Waits[bool]:
        for follower in (self._opener, *self._tail, *literals(self._form.closing)):
            if (yield from self._reader.ahead(follower, or_end=True)):
                return True
        return False

    def _close_is_missing(self) -> Waits[bool]:
        """Whether the output's last markers come next, or a parameter that is listed and not yet given."""
        reader, form = self._reader, self._form
        if (yield from reader.ahead(*self._tail, *literals(form.closing), then_end=True)):
            return True
        if not self._pairs.pad:
            return False
        if (yield from reader.ahead(*self._tail, *literals(form.head)[:2])):
            return True
        if not (yield from reader.ahead(self._opener, _KEY, ">")):
            return False
        length = start = len(self._pairs.pad + self._opener)
        while not (text := (yield from reader.peek(length + 1))).endswith(">"):
            length += 1
        return text[start:-1] in self._listed and text[start:-1] not in self._given
