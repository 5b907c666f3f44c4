"""Reading a structural tag, with the meaning that xgrammar 0.1.32 gives it."""

from __future__ import annotations

from typing import Any, TypeVar

from engine.constraints.ebnf import read_ebnf
from engine.constraints.lark import EMPTY, Lark, Part
from engine.constraints.schema import enforceable_schema
from engine.errors import RequestRejected

MAX_DEPTH = 64

T = TypeVar("T")
Element = dict[str, Any]


def read_structural_tag(tag: object, lark: Lark) -> Part:
    if not isinstance(tag, dict):
        raise _invalid("it must be an object")
    return _Reader(lark).element(_field(tag, "format", dict), [], 0)


class _Reader:
    """`ends` holds the end strings of the nearest enclosing tag, which free text may not contain."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def element(self, element: Element, ends: list[str], depth: int) -> Part:
        if depth > MAX_DEPTH:
            raise _invalid(f"it nests more than {MAX_DEPTH} levels deep")
        lark = self._lark
        match _field(element, "type", str):
            case "const_string":
                return lark.literal(_field(element, "value", str))
            case "regex":
                return lark.regex(_field(element, "pattern", str))
            case "grammar":
                return read_ebnf(_field(element, "grammar", str), lark)
            case "json_schema":
                if element.get("style", "json") != "json":
                    raise _invalid("only the 'json' style of json_schema is supported")
                return lark.json(enforceable_schema(element.get("json_schema")))
            case "any_text":
                return lark.text_without(_optional_strings(element, "excludes") + ends)
            case "sequence" | "or" as kind:
                parts = [self.element(inner, ends, depth + 1) for inner in _items(element, "elements", dict)]
                return lark.chain(parts) if kind == "sequence" else lark.choice(parts)
            case "tag":
                return self._tag(element, depth)
            case "triggered_tags":
                return self._triggered_tags(element, ends, depth)
            case "tags_with_separator":
                return self._tags_with_separator(element, depth)
            case other:
                raise _invalid(f"the type {other[:40]!r} is not supported")

    def _tag(self, tag: Element, depth: int) -> Part:
        lark = self._lark
        ends = [tag["end"]] if isinstance(tag.get("end"), str) else _items(tag, "end", str)
        begin = lark.literal(_field(tag, "begin", str))
        content = self.element(_field(tag, "content", dict), ends, depth + 1)
        return lark.chain([begin, content, lark.choice([lark.literal(end) for end in ends])])

    def _any_tag(self, element: Element, depth: int) -> Part:
        return self._lark.choice([self._tag(tag, depth + 1) for tag in _items(element, "tags", dict)])

    def _triggered_tags(self, element: Element, ends: list[str], depth: int) -> Part:
        lark, tag = self._lark, self._any_tag(element, depth)
        triggers = _items(element, "triggers", str)
        if not all(triggers) or any(sum(map(t["begin"].startswith, triggers)) != 1 for t in element["tags"]):
            raise _invalid("each tag must begin with exactly one trigger")
        text = lark.text_without(triggers + _optional_strings(element, "excludes") + ends)
        next_tag = lark.chain([text, tag])
        if element.get("stop_after_first"):
            return tag if element.get("at_least_one") else lark.choice([next_tag, text])
        return lark.chain([tag if element.get("at_least_one") else EMPTY, lark.repeat(next_tag), text])

    def _tags_with_separator(self, element: Element, depth: int) -> Part:
        lark, tags = self._lark, self._any_tag(element, depth)
        separator = lark.literal(_field(element, "separator", str))
        if not element.get("stop_after_first"):
            tags = lark.chain([tags, lark.repeat(lark.chain([separator, tags]))])
        return tags if element.get("at_least_one") else lark.choice([tags, EMPTY])


def _field(element: Element, name: str, kind: type[T]) -> T:
    value = element.get(name)
    if not isinstance(value, kind):
        raise _invalid(f"'{name}' is missing or has the wrong type")
    return value


def _items(element: Element, name: str, kind: type[T]) -> list[T]:
    items = _field(element, name, list)
    if not items or not all(isinstance(item, kind) for item in items):
        raise _invalid(f"'{name}' is empty or holds the wrong type")
    return items


def _optional_strings(element: Element, name: str) -> list[str]:
    return _items(element, name, str) if element.get(name) else []


def _invalid(problem: str) -> RequestRejected:
    return RequestRejected(f"The structural tag is not valid: {problem}.")
