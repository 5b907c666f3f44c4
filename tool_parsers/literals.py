"""Rewrites one JSON, Python or Gemma literal as JSON while it is being written.

Valid JSON passes through unchanged, unless an argument is in quotes although its schema allows no string.
Whatever comes in, what goes out is one valid value: common slips are repaired, and where the text stops
making sense the open brackets are closed and reading stops.
"""

import json
import math
import re
import sys
from collections.abc import Callable
from json.encoder import encode_basestring as quoted

from tool_parsers import schemas
from tool_parsers.reader import MAX_WORD, Reader, Sink, Waits

MAX_DEPTH = 128  # deeper values would break the recursive JSON decoders of clients
KEYWORD = re.compile(r"[\w.$@-]*")

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_BARE_KEY = re.compile(r"[^:,{}<`\n]*")
_WORD = re.compile(r"""[^\s,{}\[\]()"'<`]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LOOSE_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*(_[0-9]+)*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_HEX = re.compile(r"[0-9a-fA-F]*")
_OCTAL = re.compile(r"[0-7]*")
_LOW_SURROGATE = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_ESCAPED_START = re.compile(r'[\[{\s]+\\"')
_PYTHON_ESCAPES = {"a": "\\u0007", "v": "\\u000b", "\n": "", "/": "\\\\/"}


def scalar(word: str) -> str | None:
    """A number, boolean or null in JSON's spelling, or None if the word is none of them."""
    if len(word) >= MAX_WORD:
        return None
    if _NUMBER.fullmatch(word):
        return word
    if not _LOOSE_NUMBER.fullmatch(word):
        return _CONSTANTS.get(word.lower())
    if set(word).isdisjoint(".eE"):
        return str(int(word))
    return repr(float(word)) if math.isfinite(float(word)) else None


def whole_value(text: str) -> str | None:
    """The JSON for a text that is exactly one value and needs no guesswork, or None."""
    reader = Reader()
    reader.add(text)
    reader.ended = True
    parts: list[str] = []
    literal = Literal(reader, parts.append)
    next(literal.read(), None)  # never waits, since the text has ended
    if not literal.whole or literal.guessed or reader.offset < len(text):
        return None
    return "".join(parts)


def retyped(text: str, types: frozenset[str]) -> str | None:
    """The JSON for a text that spells a value of one of these types, perhaps quoted or escaped once more."""
    word = text.strip()
    value = scalar(word) or whole_value(word)
    if value is None or value.startswith('"') or _ESCAPED_START.match(word):
        inner = _unescaped(word)
        value = scalar(inner) or whole_value(inner)
    if value is None or value.startswith('"'):
        return None
    parsed = json.loads(value)
    if any(schemas.fits(parsed, kind) for kind in types):
        return value
    return None


def _unescaped(word: str) -> str:
    """The text of a JSON string, whose quotes may be missing. Empty if it is no such string."""
    if not word.startswith('"'):
        word = f'"{word}"'
    try:
        return str(json.loads(word, strict=False)).strip()
    except ValueError:
        return ""


class Literal:
    """Reads one value. `enders` are the markers that may follow it.

    `keys` are the declared keys of the outermost object that could not otherwise be read without quotes.
    `types_of` gives the types that the schema allows under one of that object's keys.
    """

    def __init__(
        self,
        reader: Reader,
        write: Sink,
        enders: tuple[str, ...] = (),
        raw_quote: str = "",
        python: bool = False,
        keys: tuple[str, ...] = (),
        types_of: Callable[[str], frozenset[str]] | None = None,
    ) -> None:
        self._reader = reader
        self._write = write
        self._enders = enders
        self._raw_quote = raw_quote
        self._python = python
        self._types_of = types_of
        self._last_key = '""'  # as JSON
        assignment = "=" if python else ":"
        self._keys = tuple(key + assignment for key in keys)
        self._quotes: tuple[str, ...] = ('"', "'")
        if python:
            self._quotes = ('"""', "'''", *self._quotes)
        elif raw_quote:
            self._quotes += (raw_quote,)
        self._open: list[tuple[str, str]] = []  # each bracket's closer, as it is read and as it is written
        self._pending = ""  # a comma and a key, which are written only once their value begins
        self._first = True  # the innermost bracket has no member yet
        self.whole = True  # False when something had to be closed for the model
        self.guessed = False  # True when a quote or a bare word could have meant something else

    @property
    def leftover(self) -> str:
        """Text that was read but found no place in the value."""
        return "" if self._reader.cut_here else self._pending.lstrip(", \t\r\n")

    def read(self) -> Waits[None]:
        """Read a value, or with `python` the keyword arguments of a call."""
        if self._python:
            self._push((yield from self._reader.take("(")), "{")
        else:
            self.whole = yield from self._value()
        while self._open:
            if not (yield from self._member()):
                self.whole = False
                self._write("".join(written for _, written in reversed(self._open)))
                return

    def _push(self, opener: str, written: str) -> None:
        self._open.append((_CLOSERS[opener], _CLOSERS[written]))
        self._emit(written)
        self._first = True

    def _emit(self, text: str) -> None:
        self._write(self._pending + text)
        self._pending = ""
        self._first = False

    def _member(self) -> Waits[bool]:
        """Read the next member of the innermost bracket, or its closer."""
        reader = self._reader
        closer, written = self._open[-1]
        before = yield from reader.space()
        comma = yield from reader.take(",")
        after = yield from reader.space()
        char = yield from reader.peek()
        if char in ("}", "]", ")") and any(char == outer for outer, _ in self._open):
            if not (yield from reader.take(closer)):
                self.whole = False  # The model closed an outer bracket first.
            self._open.pop()
            self._emit(before + after + written)
            return True
        comma_was_forgotten = written == "}" and char == '"'
        if not (self._first or comma or comma_was_forgotten):
            return False
        separator = "" if self._first else ","
        self._pending = before + separator + after
        if written == "}" and not (yield from self._key(keyword=closer == ")")):
            return False
        return (yield from self._value())

    def _key(self, keyword: bool) -> Waits[bool]:
        reader = self._reader
        if len(self._open) == 1 and self._keys and (declared := (yield from reader.sees(*self._keys))):
            key = quoted(reader.advance(len(declared) - 1))
        elif quote := (yield from reader.take(*self._quotes)):
            parts: list[str] = []
            yield from self._characters(quote, parts.append)
            key = f'"{"".join(parts)}"'
        else:
            self.guessed = True
            word = yield from reader.span(KEYWORD if keyword else _BARE_KEY)
            if not word.strip() or not (yield from reader.ahead("=" if keyword else ":")):
                self._pending += word
                return False
            key = quoted(word.strip())
        self._last_key = key
        self._pending += key + (yield from reader.space())
        if not (yield from reader.take(":", "=")):
            return False
        space = yield from reader.space()
        if keyword and not space:
            space = " "
        self._pending += ":" + space
        return True

    def _value(self) -> Waits[bool]:
        reader = self._reader
        quote = yield from reader.take(*self._quotes)
        if quote:
            if self._types_of and len(self._open) == 1:
                types = self._types_of(json.loads(self._last_key))
                if types and "string" not in types:
                    return (yield from self._misquoted(quote, types))
            return (yield from self._string(quote))
        reader.drop_cut(self._raw_quote)
        if opener := (yield from reader.sees("{", "[", "(")):
            if len(self._open) == MAX_DEPTH:
                return False
            self._push(reader.advance(1), "{" if opener == "{" else "[")
            return True
        word = yield from reader.span(_WORD)
        if self._python and word in ("r", "R") and (quote := (yield from reader.take(*self._quotes))):
            return (yield from self._string(quote, raw=True))
        value = scalar(word)
        if value is None and (not word or len(word) == MAX_WORD or reader.cut_here):
            self._pending += word
            return False
        if value is None:
            self.guessed = True
        self._emit(value or quoted(word))
        return True

    def _misquoted(self, quote: str, types: frozenset[str]) -> Waits[bool]:
        """Read a string where the schema allows none. Its quotes are dropped if what they hold fits."""
        self._emit("")
        write = self._write
        parts: list[str] = []
        self._write = parts.append
        closed = yield from self._string(quote)
        self._write = write
        written = "".join(parts)
        value = retyped(json.loads(written), types) if closed else None
        write(value or written)
        return closed

    def _string(self, quote: str, raw: bool = False) -> Waits[bool]:
        """A quote ends the string only where the value can end; the model forgot to escape any other."""
        reader = self._reader
        self._emit('"')
        followers = [",", "}", "]", *self._enders]
        if self._open and self._open[-1][0] == ")":
            followers.append(")")
        while (yield from self._characters(quote, self._write, raw)):
            space = yield from reader.space()
            char = yield from reader.peek()
            if not char or (space and char == '"') or (yield from reader.sees(*followers)):
                self._write('"' + space if self._open else '"')
                return True
            self.guessed = True
            self._write(quoted(quote + space)[1:-1])
        self._write('"')
        return False

    def _characters(self, quote: str, write: Sink, raw: bool = False) -> Waits[bool]:
        """Write a string's text, and read the quote after it. False if the output ends first."""
        reader = self._reader
        stops = (quote,) if quote == self._raw_quote else (quote, "\\")

        def plain(text: str) -> None:
            write(quoted(text)[1:-1])

        while stop := (yield from reader.until(stops, plain, expected=True)):
            reader.advance(len(stop))
            if stop == quote:
                return True
            if raw:  # A backslash stays, but still keeps the next character from ending the string.
                plain(stop + (yield from reader.take("\\", quote[0])))
            else:
                write((yield from self._escape(python=self._python or quote == "'")))
        return False

    def _escape(self, python: bool) -> Waits[str]:
        """The JSON for what follows a backslash. An unknown escape keeps its backslash, as in `\\d`."""
        reader = self._reader
        char = yield from reader.peek()
        if python and char in _PYTHON_ESCAPES:
            return _PYTHON_ESCAPES[reader.advance(1)]
        if char and char in "\"\\/bfnrt'":
            return reader.advance(1) if char == "'" else "\\" + reader.advance(1)
        if python and (digits := (yield from reader.span(_OCTAL, 3))):
            return quoted(chr(int(digits, 8)))[1:-1]
        if char == "u" or (python and char in ("x", "U")):
            return (yield from self._code_point(reader.advance(1)))
        return "" if reader.cut_here else "\\\\"

    def _code_point(self, letter: str) -> Waits[str]:
        reader = self._reader
        width = {"x": 2, "u": 4, "U": 8}[letter]
        digits = yield from reader.span(_HEX, width)
        if len(digits) < width or (code := int(digits, 16)) > sys.maxunicode:
            return "" if reader.cut_here else f"\\\\{letter}{digits}"
        if not 0xD800 <= code <= 0xDFFF:
            return f"\\u{digits}" if letter == "u" else quoted(chr(code))[1:-1]
        paired = code < 0xDC00 and (yield from reader.sees("\\u"))
        if paired and _LOW_SURROGATE.fullmatch((yield from reader.peek(6))):
            return f"\\u{digits[-4:]}{reader.advance(6)}"
        return "\ufffd"
