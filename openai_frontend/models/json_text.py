"""Reads JSON that arrives inside a string, such as a tool call's arguments or a schema sent as text.

The limits on a request's body do not see into its strings, so nesting is bounded again here.
"""

import json
from typing import Any

import orjson
from partial_json_parser import Allow, ensure_json  # type: ignore[import-untyped]

MAX_DEPTH = 64  # Templates, grammars and encoders walk a value by recursion.

# partial-json-parser copies the rest of the text for each member. This bounds the characters copied.
_MAX_COPIED = 100_000_000


def parse_json(text: str, *, lenient: bool = False, max_depth: int = MAX_DEPTH) -> Any:
    """The value of a whole JSON text. Raises ValueError if it is not JSON, or is nested too deeply.

    By default the text is read as a request's body is, so orjson can write the value again. With
    `lenient`, integers of any size stay exact, and NaN and lone surrogates are accepted.
    """
    try:
        value = json.loads(text) if lenient else orjson.loads(text)
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error
    brackets = text.count("[") + text.count("{")
    if brackets > max_depth and _depth(value) > max_depth:
        raise ValueError("the JSON is nested too deeply")
    return value


def repair_json(text: str, *, keep_cut_value: bool = True) -> Any:
    """Like a lenient `parse_json`, but an object that was cut short is closed first.

    A string or word that was cut is completed. Without `keep_cut_value` it is left out, as Anthropic's
    SDKs do with a stream. Raises ValueError if the text is broken in any other way, or too costly to repair.
    """
    try:
        return parse_json(text, lenient=True)
    except json.JSONDecodeError:
        return _parse_cut_object(text.lstrip(), keep_cut_value)


def _parse_cut_object(text: str, keep_cut_value: bool) -> Any:
    if not text.startswith("{"):
        raise ValueError("the text is neither JSON nor the start of an object")
    members = text.count(",") + text.count("{") + text.count("[")
    if members * len(text) > _MAX_COPIED:
        raise ValueError("the object is too large to repair")

    allowed = Allow.COLLECTION | Allow.NUM
    if keep_cut_value:
        allowed = Allow.ALL
    try:
        # The library's "fast" way is quadratic in the number of escaped quotes.
        closed = ensure_json(text, allowed, use_fast_fix=False)
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error
    if text.startswith(closed):
        raise ValueError("other text follows the object")
    return parse_json(closed, lenient=True)


def _depth(value: Any) -> int:
    """How many objects and arrays enclose the innermost value."""
    depth = 0
    level = [value]
    while True:
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return depth
        depth += 1
        level = []
        for container in containers:
            if isinstance(container, dict):
                level.extend(container.values())
            else:
                level.extend(container)
