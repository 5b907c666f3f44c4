"""The elements of an xgrammar structural tag.

xgrammar 0.1.32 calls `any_text`, `triggered_tags` and `tags_with_separator` unlimited, unless they exclude
something. Such an element may only come last in a sequence, may share an `or` only with others like it, and
inside a tag needs a real end.
"""

from collections.abc import Iterable, Sequence
from typing import Any

Element = dict[str, Any]


def const(text: str) -> Element:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Element:
    return {"type": "regex", "pattern": pattern}


def json_schema(schema: Any) -> Element:
    return {"type": "json_schema", "json_schema": schema}


def any_text(excludes: Iterable[str] = ()) -> Element:
    return {"type": "any_text", "excludes": list(excludes)}


def sequence(*parts: Element | str) -> Element:
    elements = [const(part) if isinstance(part, str) else part for part in parts if part] or [const("")]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


def either(*options: Element | str) -> Element:
    elements = [const(option) if isinstance(option, str) else option for option in options]
    if len(elements) == 1:
        return elements[0]
    if any(map(_is_unlimited, elements)):
        elements = [
            one if _is_unlimited(one) else repeated([tag("", one, "")], "", most_one=True) for one in elements
        ]
    return {"type": "or", "elements": elements}


def optional(*parts: Element | str) -> Element:
    return either("", sequence(*parts))


def tag(begin: str, content: Element, end: str | list[str]) -> Element:
    """`end` may list several endings."""
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def repeated(
    tags: Sequence[Element], separator: str, least_one: bool = True, most_one: bool = False
) -> Element:
    return {
        "type": "tags_with_separator",
        "tags": list(tags),
        "separator": separator,
        "at_least_one": least_one,
        "stop_after_first": most_one,
    }


def triggered(trigger: str, tags: Sequence[Element], excludes: Iterable[str], most_one: bool) -> Element:
    """Free text, in which the trigger must go on as one of the tags."""
    return {
        "type": "triggered_tags",
        "triggers": [trigger],
        "tags": list(tags),
        "excludes": list(excludes),
        "at_least_one": False,
        "stop_after_first": most_one,
    }


def _is_unlimited(element: Element) -> bool:
    if element["type"] in ("sequence", "or"):
        return _is_unlimited(element["elements"][-1])
    unbounded = element["type"] in ("any_text", "triggered_tags", "tags_with_separator")
    return unbounded and not element.get("excludes")
