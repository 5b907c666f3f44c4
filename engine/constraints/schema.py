"""Reducing a client's JSON Schema to the keywords that llguidance enforces.

References are resolved here, by reading the schema, so llguidance never sees an address.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, cast
from urllib.parse import unquote

from llguidance import LLMatcher

from engine.constraints.narrowing import MAX_ITEMS, Schema, narrow
from engine.errors import RequestRejected

MAX_DEPTH = 128  # subschemas inside one another, followed through references
MAX_SUBSCHEMAS = 20_000
MAX_REFERENCES = 1_000
MAX_KEYS = 1_000  # in one object, which llguidance compiles in quadratic time
# Entries in the whole schema.
MAX_TOTALS = {"properties": 5_000, "required": 5_000, "allOf": 100, "patternProperties": 100, "format": 500}
MAX_PATTERNS = 12  # that apply to one value, which llguidance intersects in exponential time

TYPE_SYNONYMS = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}

SHAPE = frozenset(
    {"type", "enum", "const", "required", "properties", "additionalProperties", "$ref", "anyOf", "allOf"}
    | {"items", "prefixItems", "additionalItems"}
)
ENFORCED = (
    SHAPE
    | {"minItems", "maxItems", "minProperties", "maxProperties"}
    | {"oneOf", "patternProperties", "pattern", "format", "minLength", "maxLength", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
)
UNENFORCEABLE = frozenset(
    {"not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
)


def enforceable_schema(schema: object) -> Schema:
    """What to give llguidance. Raises `RequestRejected`, naming any keyword that cannot be enforced."""
    rewriter = _Rewriter(schema, ENFORCED, relaxed=False)
    return narrow(rewriter.rewrite(), rewriter.written)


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
        self.written: list[Schema] = []
        self._totals = dict.fromkeys(MAX_TOTALS, 0)
        self._patterns: dict[int, int] = {}  # by the id of a written schema
        self._visited = 0

    def rewrite(self) -> Schema:
        root = self._schema(self._root, "#", 0)
        if root is False:
            raise RequestRejected("The JSON schema allows no value.")
        if root is True:
            return {}
        if self._definitions:
            root["$defs"] = self._definitions
        return root

    def _schema(self, schema: object, path: str, depth: int) -> Schema | bool:
        self._visited += 1
        if depth > MAX_DEPTH or self._visited > MAX_SUBSCHEMAS or len(self._names) > MAX_REFERENCES:
            raise RequestRejected("The JSON schema is too large or nests too deeply.")
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise RequestRejected(f"The JSON schema is not valid: {path[-100:]} must be a schema object.")
        result = {}
        for keyword, value in (_tidied(schema) if self._relaxed else schema).items():
            if keyword == "oneOf" and self._relaxed:
                keyword = "anyOf"
            self._count(keyword, value)
            if self._keeps(keyword, value, path):
                result[keyword] = self._value(keyword, value, f"{path}/{keyword}", depth + 1)
        if self._relaxed and "patternProperties" in schema and "patternProperties" not in result:
            result.pop("additionalProperties", None)  # which would now forbid the keys that matched
        if result.keys() == {"allOf"} and isinstance(only := result["allOf"], list) and len(only) == 1:
            return cast("Schema | bool", only[0])  # how older generators put a description beside a `$ref`
        self._count_patterns(result, path)
        self.written.append(result)
        return result

    def _count(self, keyword: str, value: object) -> None:
        entries = len(value) if isinstance(value, dict | list) else 1
        if keyword in MAX_TOTALS and (keyword, entries) != ("allOf", 1):
            self._totals[keyword] += entries
            if entries > MAX_KEYS or self._totals[keyword] > MAX_TOTALS[keyword]:
                raise RequestRejected(
                    f"The JSON schema is too large: it has too many entries in '{keyword}'."
                )

    def _count_patterns(self, schema: Schema, path: str) -> None:
        """At most how many patterns can meet in one string, in this schema or below it."""

        def counts(*keywords: str) -> Iterator[int]:
            for value in map(schema.get, keywords):
                members = (
                    value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
                )
                yield from (self._patterns.get(id(inner), 0) for inner in (value, *members))

        target = self._definitions.get(schema.get("$ref", "").rpartition("/")[2])
        inside = counts("properties", "patternProperties", "additionalProperties", "items", "prefixItems")
        total = max("pattern" in schema, *inside) + self._patterns.get(id(target), 0)
        total += sum(counts("allOf")) + max(counts("anyOf")) + max(counts("oneOf"))
        if total > MAX_PATTERNS:
            raise RequestRejected(f"The JSON schema applies too many 'pattern' keywords at {path[-100:]}.")
        self._patterns[id(schema)] = total

    def _keeps(self, keyword: str, value: Any, path: str) -> bool:
        if keyword == "format":  # an annotation in JSON Schema, so an unknown one is no fault
            return keyword in self._kept and _accepted({"type": "string", "format": value})
        if keyword == "pattern" and self._relaxed:
            return keyword in self._kept and _compiles({"type": "string", "pattern": value})
        if keyword == "$ref" and not (isinstance(value, str) and value[:2] in ("#", "#/")):
            problem = "must point into the same schema, as '#/$defs/name' does"
        elif keyword == "minItems" and isinstance(value, int | float) and value > MAX_ITEMS:
            problem = f"is over {MAX_ITEMS}"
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


def _tidied(schema: Schema) -> Schema:
    """Without the slips of generators: Go's null and PHP's `[]` for nothing, and other languages' types."""
    tidy = {keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"}
    if tidy.get("properties") == []:
        tidy["properties"] = {}
    if isinstance(name := tidy.get("type"), str):
        tidy["type"] = TYPE_SYNONYMS.get(name.lower(), name.lower())
    return tidy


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


def _compiles(schema: Schema) -> bool:
    try:
        return _accepted(enforceable_schema(schema))
    except RequestRejected:
        return False


def _accepted(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")
