"""The grammar of one call's arguments, in each kind of body.

A JSON body is left to the backend's schema compiler. The other bodies are built here from the schema's keys
and types, and hand it the values that are spelled as in JSON.
"""

from collections.abc import Mapping
from typing import Any

from tool_parsers import schemas
from tool_parsers.elements import (
    Element,
    any_text,
    const,
    either,
    json_schema,
    optional,
    regex,
    repeated,
    sequence,
    tag,
)
from tool_parsers.formats import Envelope, Format, Keywords, Pairs, Slot, literals
from tool_parsers.schemas import Schema
from tool_parsers.writing import fill, raw_quoted, to_json

ANY_OBJECT: Schema = {"type": "object", "additionalProperties": True}
NO_ARGUMENTS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}

MAX_VALUES = 400  # spelled out for one tool; the rest take any value
MAX_NESTING = 6
MAX_FREE_NESTING = 4  # of a Gemma value with no schema: its strings need markers, so no rule can recurse
MAX_BOUNDED_TEXT = 256  # a longer maxLength is not worth refusing "<" for
MAX_ORDERED_OPTIONAL = 8

_KEY = "[A-Za-z0-9_.$@-]{1,64}"
_NUMBER = r"-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,3})?"
_PYTHON_SCALARS = {"boolean": ("True", "False"), "null": ("None",)}
_PYTHON_STRING = r"'([^'\\\n]|\\[^\n])*'"
_ANY_PYTHON = r"""root ::= value
value ::= string | number | "True" | "False" | "None" | "true" | "false" | "null" | list | dict
list ::= "[" (value (", " value)*)? "]"
dict ::= "{" (string ": " value (", " string ": " value)*)? "}"
string ::= "\"" ([^"\\\n] | "\\" [^\n])* "\"" | "'" ([^'\\\n] | "\\" [^\n])* "'"
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
"""
_STRING_RULES = frozenset({"pattern", "format", "minLength", "maxLength"})
_ARRAY_RULES = frozenset({"minItems", "maxItems", "prefixItems"})


def arguments_grammar(form: Format, schema: Schema) -> Element:
    body = form.body
    if isinstance(body, Pairs):
        return _pairs(body, schema)
    if isinstance(body, Keywords):
        return _Literals(schema, "").members(schema, 0, "()")
    if isinstance(body, Envelope) or not body.raw_quote:
        # Whatever else the schema allows, the parser takes only an object for arguments.
        only_object = schemas.types(schema, schema) == {"object"}
        return json_schema(dict(schema) if only_object else {**schema, "type": "object"})
    return _Literals(schema, body.raw_quote).members(schema, 0, "{}")


def _parameters(schema: Schema, root: Schema) -> list[tuple[str, Any, bool]] | None:
    """Each key with its schema and whether it is required, or None when any key will do."""
    listed, required = schemas.properties(schema, root), schemas.required(schema, root)
    listed |= {key: {} for key in sorted(required - listed.keys())}
    others = schemas.unlisted(schema, root)
    if not listed and others is not False and (others is not None or "properties" not in schema):
        return None
    return [(key, member, key in required) for key, member in listed.items()]


def _choices(kind: str, schema: Schema) -> list[Any]:
    return [value for value in schemas.choices(schema) if schemas.fits(value, kind)]


def _length(schema: Schema) -> str:
    """A short string's bounds as a regex count, or ""."""
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    short = type(least) is int and type(most) is int and 0 <= least <= most and 0 < most <= MAX_BOUNDED_TEXT
    return f"{{{least},{most}}}" if short else ""


def _raw_string(
    begin: str, schema: Schema, end: str, pad: str = "", excludes: tuple[str, ...] = ()
) -> Element:
    if choices := _choices("string", schema):
        return either(*(begin + pad + choice + pad + end for choice in choices))
    if count := _length(schema):
        return sequence(begin + pad, regex(f"[^<]{count}"), pad + end)
    return tag(begin + pad, any_text(excludes), end)


def _pairs(pairs: Pairs, schema: Schema) -> Element:
    parameters = _parameters(schema, schema)
    if parameters is None:
        at = pairs.head.index(Slot.KEY)
        value = _pair_value(pairs, schemas.unlisted(schema, schema), schema)
        pair = tag(fill(pairs.head[:at], {}), sequence(regex(_KEY), value), pairs.after)
        return sequence(_blank_line(pairs), repeated([pair], "", least_one=False))
    parts = []
    for key, member, required in parameters:
        start = fill(pairs.head[: pairs.head.index(Slot.KEY)], {}) + key
        parts.append(
            (sequence if required else optional)(start, _pair_value(pairs, member, schema), pairs.after)
        )
    return sequence(*parts, "" if any(required for _, _, required in parameters) else _blank_line(pairs))


def _blank_line(pairs: Pairs) -> Element | str:
    """DeepSeek writes one in a call with no arguments."""
    return optional("\n") if Slot.IS_STRING in pairs.head else ""


def _pair_value(pairs: Pairs, schema: Any, root: Schema) -> Element:
    """From the end of the key to the end of the closing tag."""
    rest = pairs.head[pairs.head.index(Slot.KEY) + 1 :]
    as_string, as_json = (fill(rest, {Slot.IS_STRING: flag}) for flag in ("true", "false"))
    options, others = [], []
    alternatives = schemas.alternatives(schema, root)
    for kind, member in alternatives or [("string", {})]:
        if kind == "string":
            excludes = literals(pairs.head)[:1] if pairs.pad else ()
            options.append(_raw_string(as_string, member, pairs.close, pairs.pad, excludes))
        else:
            others.append(_json_value(kind, member, root, python=bool(pairs.pad)))
    if not alternatives and as_json != as_string:
        others.append(json_schema({}))
    if others:
        options.append(sequence(as_json + pairs.pad, either(*others), pairs.pad + pairs.close))
    return either(*options)


def _json_value(kind: str, schema: Schema, root: Schema, python: bool) -> Element:
    if choices := _choices(kind, schema):
        spellings = (to_json, repr) if python else (to_json,)
        return either(*dict.fromkeys(spell(choice) for choice in choices for spell in spellings))
    if kind in _PYTHON_SCALARS:
        words = ("true", "false") if kind == "boolean" else ("null",)
        return either(*words, *(_PYTHON_SCALARS[kind] if python else ()))
    return json_schema(schemas.standalone(schema, root))


class _Literals:
    """Values in Python's spelling, or with `quote` in Gemma's."""

    def __init__(self, root: Schema, quote: str) -> None:
        self._root = root
        self._quote = quote
        self._comma = "," if quote else ", "
        self._left = MAX_VALUES

    def members(self, schema: Schema, depth: int, brackets: str) -> Element:
        opener, closer = brackets[0], brackets[1]
        assign = "=" if opener == "(" else ":" if self._quote else ": "
        bare = bool(self._quote) or opener == "("
        parameters = _parameters(schema, self._root)
        if parameters is None:
            key = regex(_KEY) if bare else either(regex(_PYTHON_STRING), json_schema({"type": "string"}))
            value = self._value(schemas.unlisted(schema, self._root), depth + 1)
            return self._list(opener, [sequence(key, assign, value)], closer)
        members = [
            sequence(key if bare else either(to_json(key), repr(key)), assign, self._value(member, depth + 1))
            for key, member, _ in parameters
        ]
        needed = [required for _, _, required in parameters]
        if any(needed):
            return sequence(opener, self._in_order(members, needed), closer)
        if members and (depth or len(members) > MAX_ORDERED_OPTIONAL):
            return self._list(opener, members, closer)
        starts = (self._in_order(members[at:], [True, *needed[at + 1 :]]) for at in range(len(members)))
        return sequence(opener, either("", *starts), closer)

    def _in_order(self, members: list[Element], needed: list[bool]) -> Element:
        """Commas hang on the first member that must be there."""
        first = needed.index(True)
        before = [optional(member, self._comma) for member in members[:first]]
        later = zip(members[first + 1 :], needed[first + 1 :], strict=True)
        after = [(sequence if required else optional)(self._comma, member) for member, required in later]
        return sequence(*before, members[first], *after)

    def _list(self, opener: str, items: list[Element], closer: str, least_one: bool = False) -> Element:
        return tag(opener, repeated([tag("", item, "") for item in items], self._comma, least_one), closer)

    def _value(self, schema: Any, depth: int) -> Element:
        alternatives = schemas.alternatives(schema, self._root)
        self._left -= max(len(alternatives), 1)
        if not alternatives:
            return self._anything(MAX_FREE_NESTING if depth <= 1 and self._left > 0 else 1)
        return either(*(self._typed(kind, member, depth) for kind, member in alternatives))

    def _typed(self, kind: str, schema: Schema, depth: int) -> Element:
        quote = self._quote
        if quote and (choices := _choices(kind, schema)):
            return either(*(raw_quoted(choice, quote) for choice in choices))
        if kind == "string" and quote:
            return _raw_string(quote, schema, quote)
        spelled_out = depth < MAX_NESTING and self._left > 0 and not schemas.choices(schema)
        if kind == "object" and spelled_out:
            return self.members(schema, depth, "{}")
        if kind == "array" and spelled_out and (quote or _ARRAY_RULES.isdisjoint(schema)):
            item = self._value(schema.get("items"), depth + 1)
            return self._list("[", [item], "]", least_one=bool(schema.get("minItems")))
        if quote and kind in ("object", "array"):
            return self._free_containers(self._anything(1))[kind]
        value = _json_value(kind, schema, self._root, python=not quote)
        if kind != "string" or schemas.choices(schema):
            return value
        if _STRING_RULES.isdisjoint(schema):
            return either(value, regex(_PYTHON_STRING))
        if (count := _length(schema)) and "pattern" not in schema and "format" not in schema:
            return either(value, regex(rf"'[^'\\\n]{count}'"))
        return value

    def _anything(self, nesting: int) -> Element:
        if not self._quote:
            return {"type": "grammar", "grammar": _ANY_PYTHON}
        scalars = (_raw_string(self._quote, {}, self._quote), regex(f"true|false|null|{_NUMBER}"))
        return either(
            *scalars, *(self._free_containers(self._anything(nesting - 1)).values() if nesting else ())
        )

    def _free_containers(self, item: Element) -> Mapping[str, Element]:
        member = sequence(regex(_KEY), const(":"), item)
        return {"array": self._list("[", [item], "]"), "object": self._list("{", [member], "}")}
