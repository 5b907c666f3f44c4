"""Reading a client's JSON Schema: each keyword is checked, and each reference is followed.

This is the first of the steps that `enforceable.py` lists. Annotations and unknown keywords end here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from engine.constraints.pointers import follow, is_local
from engine.constraints.probes import Probes
from engine.constraints.regex import llguidance_pattern
from engine.errors import RequestRejected

MAX_DEPTH = 128  # subschemas inside one another, followed through references
MAX_SUBSCHEMAS = 20_000
MAX_REFERENCES = 1_000
MAX_ITEMS = 10_000  # each counted item costs a grammar rule
MAX_STEPS = 1_000_000  # of combining and comparing subschemas, which can grow exponentially

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
UNENFORCEABLE = frozenset(
    {"not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
)
LIMITS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_type(value: object) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and all(name in TYPES for name in names)


def _is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_a(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


# Each keyword that takes effect, and what its value must look like.
_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "const": _is_a(object),
    "required": _is_strings,
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(("$ref", "pattern", "format"), _is_a(str)),
    **dict.fromkeys(("enum", "anyOf", "oneOf", "allOf", "prefixItems"), _is_a(list)),
    **dict.fromkeys(("properties", "patternProperties"), _is_a(dict)),
    **dict.fromkeys(("additionalProperties", "items"), _is_a(dict, bool)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(LIMITS, _is_count),
}


@dataclass(eq=False, slots=True)
class Subschema:
    """A schema object whose keywords are well formed. Each schema inside it, `$ref` too, is a `Subschema`."""

    path: str
    keywords: dict[str, Any] = field(default_factory=dict)


class Context:
    """What the steps share while they work on one schema."""

    def __init__(self, relaxed: bool) -> None:
        self.relaxed = relaxed
        self.dropped: dict[str, None] = {}  # each keyword that a relaxed schema lost, and where, in order
        self.probes = Probes()
        self._steps = 0

    def refuse(self, keyword: str, path: str, problem: str) -> None:
        """Raise `RequestRejected`, unless the schema is relaxed. Then the caller must drop the keyword."""
        place = f"'{keyword}' at {path[-60:]}"
        if not self.relaxed:
            raise RequestRejected(f"The JSON schema's {place} {problem}.")
        self.dropped[place] = None

    def spend(self, steps: int = 1) -> None:
        """Count work against `MAX_STEPS`."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise RequestRejected("The JSON schema is too complex: its parts combine in too many ways.")


def read_schema(root: object, context: Context) -> Subschema:
    return _SchemaReader(root, context).subschema(root, "#", depth=0)


class _SchemaReader:
    def __init__(self, root: object, context: Context) -> None:
        self._root = root
        self._context = context
        self._referred: dict[str, Subschema] = {}
        self._count = 0

    def subschema(self, schema: object, path: str, depth: int) -> Subschema:
        result = Subschema(path)
        self._fill(result, schema, depth)
        return result

    def _fill(self, result: Subschema, schema: object, depth: int) -> None:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_SUBSCHEMAS or len(self._referred) > MAX_REFERENCES:
            raise RequestRejected("The JSON schema is too large or nests too deeply.")
        if schema is False:
            result.keywords["anyOf"] = []
        elif isinstance(schema, dict):
            for keyword, value in _in_current_draft(schema).items():
                problem = self._problem(keyword, value)
                if problem:
                    self._context.refuse(keyword, result.path, problem)
                elif keyword in _WELL_FORMED:
                    result.keywords[keyword] = self._read(keyword, value, result.path, depth + 1)
            if "patternProperties" in schema and "patternProperties" not in result.keywords:
                result.keywords.pop("additionalProperties", None)  # it would forbid the keys that matched
        elif schema is not True:
            self._context.refuse("subschema", result.path, "must be a schema object")

    def _problem(self, keyword: str, value: Any) -> str:
        """Why the keyword cannot be kept, or ""."""
        if keyword in UNENFORCEABLE and not _says_nothing(keyword, value):
            return "cannot be enforced"
        if keyword not in _WELL_FORMED:
            return ""
        if not _WELL_FORMED[keyword](value):
            return f"has the invalid value {value!r:.60}"
        if keyword == "$ref" and not is_local(value):
            return "must point into the same schema, as '#/$defs/name' does"
        if keyword == "$ref" and follow(self._root, value) is None:
            return f"points to nothing: {value!r:.100}"
        if keyword == "minItems" and value > MAX_ITEMS:
            return f"is over {MAX_ITEMS}"
        if keyword == "pattern":
            return self._pattern_problem(value)
        if keyword == "patternProperties":
            for pattern in value:
                problem = self._pattern_problem(pattern)
                if problem:
                    return problem
        return ""

    def _pattern_problem(self, pattern: str) -> str:
        try:
            probe = self._context.probes.of({"type": "string", "pattern": llguidance_pattern(pattern)})
        except RequestRejected:
            return "ends with a lone backslash"
        if probe.problem and not probe.allows_nothing:
            return f"cannot be enforced: {probe.problem}"
        return ""

    def _read(self, keyword: str, value: Any, parent: str, depth: int) -> Any:
        path = f"{parent}/{keyword}"
        if keyword == "$ref":
            return self._reference(value, depth)
        if keyword in ("properties", "patternProperties"):
            return {key: self.subschema(inner, f"{path}/{key}", depth) for key, inner in value.items()}
        if keyword in ("anyOf", "allOf", "oneOf", "prefixItems"):
            return [self.subschema(inner, f"{path}/{i}", depth) for i, inner in enumerate(value)]
        if keyword in ("items", "additionalProperties"):
            return self.subschema(value, path, depth)
        if keyword in LIMITS:
            return int(value)
        return value

    def _reference(self, reference: str, depth: int) -> Subschema:
        if reference not in self._referred:
            self._referred[reference] = Subschema(reference)  # before it is filled, for recursive uses
            self._fill(self._referred[reference], follow(self._root, reference), depth)
        return self._referred[reference]


def _in_current_draft(schema: dict[str, Any]) -> dict[str, Any]:
    """Older drafts write a tuple as a list in `items`, and an exclusive bound as a boolean."""
    current = dict(schema)
    additional_items = current.pop("additionalItems", True)
    if isinstance(current.get("items"), list):
        current["prefixItems"] = current["items"]
        current["items"] = additional_items
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(current.get(exclusive), bool):
            is_exclusive = current.pop(exclusive)
            if is_exclusive and inclusive in current:
                current[exclusive] = current.pop(inclusive)
    return current


def _says_nothing(keyword: str, value: object) -> bool:
    if keyword == "uniqueItems":
        return value is False
    if keyword == "propertyNames" and value == {"type": "string"}:
        return True
    return keyword not in ("not", "if", "contains") and value in (True, {})
