"""Narrowing a schema for generation: whatever the result allows, the client's schema allows too."""

from __future__ import annotations

import json
from functools import cache
from math import inf
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from engine.constraints.regex import rust_regex

MAX_ITEMS = 10_000  # each counted item costs a grammar rule
SAFE_INTEGER = 2**53 - 1
CEILINGS = {
    "maximum": SAFE_INTEGER,
    "exclusiveMaximum": SAFE_INTEGER,
    "maxLength": 10**9,
    "maxItems": MAX_ITEMS,
}
FLOORS = {"minimum": -SAFE_INTEGER, "exclusiveMinimum": -SAFE_INTEGER}

Schema = dict[str, Any]


def narrow(root: Schema, schemas: list[Schema]) -> Schema:
    """Edit in place all of `root`'s `schemas`, whose references point straight into its `$defs`."""
    # As in xgrammar, no key is generated that the schema does not list. Where several schemas describe
    # one object, none of them has the whole list.
    close = not any(map(_intersects, schemas))
    for schema in schemas:
        if close and _lists_every_key(schema):
            schema["additionalProperties"] = False
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = rust_regex(schema["pattern"])
        for keyword, value in schema.items():
            if isinstance(value, int | float):  # the limits of a 64-bit type are too wide for llguidance
                schema[keyword] = min(max(value, FLOORS.get(keyword, -inf)), CEILINGS.get(keyword, inf))
        options = schema.get("oneOf")
        if (
            isinstance(options, list)
            and "anyOf" not in schema
            and _tell_apart(options, root.get("$defs", {}))
        ):
            schema["anyOf"] = schema.pop("oneOf")
    return root | {"x-guidance": _spacing()}


def _tell_apart(options: list[Any], definitions: Schema) -> bool:
    """Whether no value can match two options. Objects that differ in a tag key are made to require it.

    llguidance proves this for other cases, but not through references, which tagged unions always use.
    """
    options = [_resolve(option, definitions) for option in options]
    if _distinct_constants(options):
        return True
    if not all(option.get("type") == "object" and _lists_required_keys(option) for option in options):
        return False
    for key in options[0]["properties"]:
        if _distinct_constants([_resolve(option["properties"].get(key), definitions) for option in options]):
            for option in options:
                option["required"] = list(dict.fromkeys([*option.get("required", []), key]))
            return True
    return False


def _resolve(schema: object, definitions: Schema) -> Schema:
    if isinstance(schema, dict) and "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    return schema if isinstance(schema, dict) else {}


def _distinct_constants(schemas: list[Schema]) -> bool:
    constants = []
    for schema in schemas:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if not isinstance(values, list) or any(isinstance(value, dict | list) for value in values):
            return False
        constants += [(isinstance(value, bool), value) for value in values]
    return len(set(constants)) == len(constants)


def _intersects(schema: Schema) -> bool:
    sources = sum(keyword in schema for keyword in ("anyOf", "oneOf", "allOf", "$ref"))
    sources += any(keyword in schema for keyword in ("properties", "required", "items"))
    return sources > 1 or (isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1)


def _lists_required_keys(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return all(isinstance(key, str) and key in properties for key in required)


def _lists_every_key(schema: Schema) -> bool:
    invites_more = schema.keys() & {"additionalProperties", "patternProperties", "minProperties"}
    return _lists_required_keys(schema) and not invites_more


@cache
def _spacing() -> Schema:
    """At most one space after a comma or colon, and no other whitespace, so that a model cannot ramble.

    Old llguidance lets a `whitespace_pattern` repeat without bound, and reads separators as plain text.
    """
    optional = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    grammar = f"start: %json {json.dumps({'type': 'array', 'x-guidance': optional})}"
    reads_regex = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0).consume_tokens(
        list(b"[1,2]")
    )
    return optional if reads_regex else optional | {"item_separator": ", ", "key_separator": ": "}
