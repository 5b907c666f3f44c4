"""Gives a type to the unquoted value of a tag, from what its schema allows and what its text spells."""

import re
from json.encoder import encode_basestring as quoted

from tool_parsers.literals import retyped, scalar, whole_value
from tool_parsers.reader import MAX_WORD, Sink

_SCALAR_TYPES = {"true": {"boolean"}, "false": {"boolean"}, "null": {"null"}}
_SCALAR_START = re.compile(r"[-+.\d_eE]*|t(r(ue?)?)?|f(a(l(se?)?)?)?|n(u(ll?)?|o(ne?)?)?", re.IGNORECASE)


class RawValue:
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
            return
        text = "".join(self._held)
        value = self._other(text) if self._may_be_other() else None
        self._write(value or quoted(text))

    def _may_be_other(self) -> bool:
        """Whether what has come so far could still be the start of something other than a string."""
        if "string" not in self._types:
            return True
        if self._types <= {"string", "null"}:
            return "null" in self._types and any(null.startswith(self._start) for null in self._nulls)
        start = self._start.strip()
        if start.startswith("{"):
            return "object" in self._types
        if start.startswith("["):
            return "array" in self._types
        return len(self._start) < MAX_WORD and bool(_SCALAR_START.fullmatch(start))

    def _other(self, text: str) -> str | None:
        """The JSON of the whole text, unless it is to stay a string."""
        word = text.strip()
        value = scalar(word)
        if "string" not in self._types:
            return retyped(word, self._types) or value or whole_value(word)
        if value is None:
            return whole_value(word)
        # A string is allowed too, so only the usual spelling makes the text a scalar.
        spellings = self._nulls if value == "null" else (value, "True", "False")
        if text not in spellings:
            return None
        types = _SCALAR_TYPES.get(value, {"number"})
        if value.lstrip("-").isdigit():
            types = {"number", "integer"}
        return value if self._types & types else None
