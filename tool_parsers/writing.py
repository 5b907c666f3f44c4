"""Writes calls as a model would, from a format's description."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tool_parsers.formats import Envelope, Format, Keywords, Pairs, Pieces, Slot


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_calls(form: Format, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    written = []
    for number, (name, arguments) in enumerate(calls):
        head = fill(form.head, {Slot.NAME: name, Slot.NUMBERED_NAME: f"functions.{name}:{number}"})
        written.append(head + _body(form, name, arguments) + "".join(form.tail))
    return "".join((*form.opening, form.separator.join(written), *form.closing))


def fill(pieces: Pieces, slots: Mapping[Slot, str]) -> str:
    return "".join(piece if isinstance(piece, str) else slots[piece] for piece in pieces)


def raw_quoted(value: Any, quote: str) -> str:
    """A value with bare keys, and its strings raw between two `quote` markers."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{raw_quoted(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(raw_quoted(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else to_json(value)


def _body(form: Format, name: str, arguments: Mapping[str, Any]) -> str:
    body = form.body
    if isinstance(body, Envelope):
        return to_json({"name": name, body.key: arguments})
    if isinstance(body, Keywords):
        return "(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
    if isinstance(body, Pairs):
        return "".join(_pair(body, key, value) for key, value in arguments.items())
    return raw_quoted(arguments, body.raw_quote) if body.raw_quote else to_json(arguments)


def _pair(pairs: Pairs, key: str, value: Any) -> str:
    head = fill(pairs.head, {Slot.KEY: key, Slot.IS_STRING: to_json(isinstance(value, str))})
    text = value if isinstance(value, str) else to_json(value)
    return head + pairs.pad + text + pairs.pad + pairs.close + pairs.after
