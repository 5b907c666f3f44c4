"""Reducing a client's JSON Schema to the keywords that llguidance enforces.

References are resolved here, by reading the schema, so llguidance never sees an address.
"""

from __future__ import annotations

import json
from functools import cache
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, LLTokenizer

from engine.constraints.regex import rust_regex
from engine.errors import RequestRejected

MAX_DEPTH = 128  # subschemas inside one another, followed through references
MAX_SUBSCHEMAS = 20_000
MAX_REFERENCES = 1_000
MAX_COUNT = 10_000  # of items or properties, each of which costs a grammar rule

SHAPE = frozenset(
    {"type", "enum", "const", "required", "properties", "additionalProperties", "$ref", "anyOf", "allOf"}
    | {"items", "prefixItems", "additionalItems"}
)
COUNTS = frozenset({"minItems", "maxItems", "minProperties", "maxProperties"})
ENFORCED = (
    SHAPE
    | COUNTS
    | {"oneOf", "patternProperties", "pattern", "format", "minLength", "maxLength", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
)
UNENFORCEABLE = frozenset(
    {"not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
)

Schema = dict[str, Any]


def enforceable_schema(schema: object) -> Schema:
    """What to give llguidance. Raises `RequestRejected`, naming any keyword that cannot be enforced."""
    return _Rewriter(schema, ENFORCED, relaxed=False).for_llguidance()


def relax_schema(schema: Schema) -> Schema:
    """A copy without annotations and without what cannot be enforced, so that it allows at least as much.

    It compiles the schema, so call it in a thread. Raises `RequestRejected` if the schema is malformed.
    """
    relaxed = _Rewriter(schema, ENFORCED, relaxed=True).rewrite()
    return relaxed if _compiles(relaxed) else _Rewriter(schema, SHAPE, relaxed=True).rewrite()


class _Rewriter:
    def __init__(self, root: object, kept: frozenset[str], relaxed: bool) -> None:
        self._root = root
        self._kept = kept
        self._relaxed = relaxed
        self._names: dict[str, str] = {}  # reference -> its name in `_definitions`
        self._definitions: Schema = {}
        self._written: list[Schema] = []
        self._visited = 0

    def rewrite(self) -> Schema:
        root = self._schema(self._root, "#", 0)
        if root is False:
            raise RequestRejected("The JSON schema allows no value.")
        return ({} if root is True else root) | ({"$defs": self._definitions} if self._definitions else {})

    def for_llguidance(self) -> Schema:
        root = self.rewrite()
        schemas = [root, *self._written]
        # As in xgrammar, no key is generated that the schema does not list. Where several schemas describe
        # one object, none of them has the whole list.
        close = not any(map(_intersects, schemas))
        for schema in schemas:
            if close and _lists_every_key(schema):
                schema["additionalProperties"] = False
            if isinstance(schema.get("pattern"), str):
                schema["pattern"] = rust_regex(schema["pattern"])
        return root | {"x-guidance": _spacing()}

    def _schema(self, schema: object, path: str, depth: int) -> Schema | bool:
        self._visited += 1
        if depth > MAX_DEPTH or self._visited > MAX_SUBSCHEMAS or len(self._names) > MAX_REFERENCES:
            raise RequestRejected("The JSON schema is too large or nests too deeply.")
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise RequestRejected(f"The JSON schema is not valid: {path[-100:]} must be a schema object.")
        result = {}
        for keyword, value in schema.items():
            if keyword == "oneOf" and self._relaxed:
                keyword = "anyOf"
            if self._keeps(keyword, value, path):
                result[keyword] = self._value(keyword, value, f"{path}/{keyword}", depth + 1)
        if self._relaxed and "patternProperties" in schema and "patternProperties" not in result:
            result.pop("additionalProperties", None)  # which would now forbid the keys that matched
        self._written.append(result)
        return result

    def _keeps(self, keyword: str, value: Any, path: str) -> bool:
        if keyword == "format":  # an annotation in JSON Schema, so an unknown one is no fault
            return keyword in self._kept and _accepted({"type": "string", "format": value})
        if keyword == "pattern" and self._relaxed:
            return keyword in self._kept and _compiles({"type": "string", "pattern": value})
        if keyword == "$ref" and not (isinstance(value, str) and value[:2] in ("#", "#/")):
            problem = "must point into the same schema, as '#/$defs/name' does"
        elif keyword in COUNTS and isinstance(value, int | float) and value > MAX_COUNT:
            problem = f"is over {MAX_COUNT}"
        elif keyword in UNENFORCEABLE and not _says_nothing(keyword, value):
            problem = "cannot be enforced"
        else:
            return keyword in self._kept
        if self._relaxed:
            return False
        raise RequestRejected(f"The JSON schema's '{keyword}' at {path[-100:]} {problem}.")

    def _value(self, keyword: str, value: Any, path: str, depth: int) -> Any:
        if keyword == "$ref":
            return self._reference(value, depth)
        if keyword in ("properties", "patternProperties") and isinstance(value, dict):
            return {key: self._schema(inner, f"{path}/{key}", depth) for key, inner in value.items()}
        if keyword in ("anyOf", "allOf", "oneOf", "prefixItems", "items") and isinstance(value, list):
            return [self._schema(inner, f"{path}/{i}", depth) for i, inner in enumerate(value)]
        if keyword in ("items", "additionalItems", "additionalProperties"):
            return self._schema(value, path, depth)
        return value

    def _reference(self, reference: str, depth: int) -> str:
        if reference not in self._names:
            name = self._names[reference] = f"d{len(self._names)}"
            self._definitions[name] = self._schema(_follow(self._root, reference), reference, depth)
        return f"#/$defs/{self._names[reference]}"


def _follow(target: Any, reference: str) -> object:
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        raise RequestRejected(f"The JSON schema's '$ref' {reference[:100]!r} points to nothing.") from None
    return target


def _says_nothing(keyword: str, value: object) -> bool:
    if keyword == "uniqueItems":
        return value is False
    if keyword == "propertyNames" and value == {"type": "string"}:
        return True
    return keyword not in ("not", "if", "contains") and value in (True, {})


def _intersects(schema: Schema) -> bool:
    sources = sum(keyword in schema for keyword in ("anyOf", "oneOf", "allOf", "$ref"))
    sources += any(keyword in schema for keyword in ("properties", "required", "items"))
    return sources > 1 or (isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1)


def _lists_every_key(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not schema.keys() & {"additionalProperties", "patternProperties", "minProperties"}
    )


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


def _compiles(schema: Schema) -> bool:
    try:
        return _accepted(enforceable_schema(schema))
    except RequestRejected:
        return False


def _accepted(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")
