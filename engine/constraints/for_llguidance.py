"""Shapes as a JSON schema for llguidance, whose compiler is sound on the plain cases that it is given."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal
from functools import cache
from typing import Any

from engine.constraints.merging import COUNT_KEYWORDS
from engine.constraints.numbers import Bound, Interval, exact, json_number
from engine.constraints.old_llguidance import MISREAD, is_misread
from engine.constraints.probes import Probe
from engine.constraints.regex import llguidance_pattern, write_regex
from engine.constraints.schema import Context
from engine.constraints.shapes import Shape, Union
from engine.constraints.strings import other_keys

Schema = dict[str, Any]

LARGEST_BOUND = 2**53 - 1  # llguidance holds numbers as floats
MAX_DECIMAL_PLACES = 9  # of a bound. llguidance may round a longer one outwards.
MAX_PATTERNS = 12  # that apply to one string, which llguidance intersects in exponential time


def fit(shape: Shape, context: Context) -> None:
    """Refuse, or else drop, what the installed llguidance cannot enforce."""
    if shape.kind == "string":
        _fit_string(shape, context)
    elif shape.kind in ("number", "integer"):
        _fit_number(shape, context)
    elif shape.kind == "object":
        _fit_object(shape, context)


def fit_constants(shape: Shape, context: Context) -> None:
    if not _survives_as_float(shape.constants):
        context.refuse("enum", shape.path, "has an integer too large for llguidance to write exactly")
        shape.constants = None


def _survives_as_float(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return all(map(_survives_as_float, value))
    return not isinstance(value, int) or exact(float(Decimal(value))) == value


def _fit_string(shape: Shape, context: Context) -> None:
    # A format is an annotation in JSON Schema, so an unknown one is no fault.
    probes = context.probes
    shape.formats = [
        name for name in shape.formats if not probes.of({"type": "string", "format": name}).problem
    ]
    if len(shape.patterns) + len(shape.formats) > MAX_PATTERNS:
        context.refuse("pattern", shape.path, "is one of too many 'pattern' keywords on one string")
        shape.patterns = []
        shape.formats = []
    if any(map(is_misread, shape.patterns)):
        context.refuse("pattern", shape.path, MISREAD)
        shape.patterns = []
    if shape.patterns and not _compiles("pattern", shape, context):
        shape.patterns = []
    if (shape.formats or shape.least) and not _compiles("minLength", shape, context):
        shape.least = 0
        shape.most = None


def _fit_number(shape: Shape, context: Context) -> None:
    shape.interval = shape.interval.clamped(LARGEST_BOUND)
    narrowed = _without_whole_exclusive_bounds(shape.interval.rounded(MAX_DECIMAL_PLACES))
    if narrowed.is_empty():
        context.refuse("minimum", shape.path, "is too close to 'maximum' for llguidance")
        narrowed = Interval()
    shape.interval = narrowed
    if shape.multiples and not _compiles("multipleOf", shape, context):
        shape.multiples = []
    if shape.interval == Interval():
        return
    keyword = "minimum" if shape.interval.low else "maximum"
    if not _survives_as_float(_scalar_schema(shape)):
        context.refuse(keyword, shape.path, "is too large for llguidance")
        shape.interval = Interval()
    elif not _compiles(keyword, shape, context):
        shape.interval = Interval()


def _without_whole_exclusive_bounds(interval: Interval) -> Interval:
    """In a range narrower than 1, llguidance allows an exclusive bound that is whole: 0 in (0, 0.5)."""
    low, high = interval.low, interval.high
    if not low or not high or high.value - low.value >= 1:
        return interval
    return Interval(_moved_inwards(low, direction=1), _moved_inwards(high, direction=-1))


def _moved_inwards(bound: Bound, direction: int) -> Bound:
    if not bound.exclusive or bound.value != int(bound.value):
        return bound
    step = max(10**-MAX_DECIMAL_PLACES, math.ulp(bound.value))
    return Bound(exact(float(bound.value) + direction * step))


def _compiles(keyword: str, shape: Shape, context: Context) -> bool:
    """If not, the keyword is refused. A shape that compiles to nothing is no longer writable."""
    probe = context.probes.of(_scalar_schema(shape))
    if probe.allows_nothing:
        shape.writable = False
    elif probe.problem:
        context.refuse(keyword, shape.path, f"cannot be enforced: {probe.problem}")
        return False
    return True


def _fit_object(shape: Shape, context: Context) -> None:
    if shape.least == 0 and shape.most is None:
        return
    outline = {
        "type": "object",
        "properties": dict.fromkeys(shape.writable_properties(), True),
        "required": sorted(shape.always_written()),
        "additionalProperties": shape.writes_unlisted_keys(),
    }
    problem = context.probes.of(outline | _counts(shape)).problem
    if problem:
        keyword = "minProperties" if shape.least else "maxProperties"
        context.refuse(keyword, shape.path, f"cannot be enforced: {problem}")
        shape.least = 0
        shape.most = None


def write_schema(root: Union, uses: Counter[Shape]) -> Schema:
    """The shapes as standard JSON Schema, from which reading gives the same shapes again."""
    return _Writer(uses, for_matcher=False).write(root)


def write_matcher_schema(root: Union, uses: Counter[Shape]) -> Schema:
    """The same, with llguidance's options and the ways round its faults."""
    return _Writer(uses, for_matcher=True).write(root) | {"x-guidance": _spacing()}


class _Writer:
    def __init__(self, uses: Counter[Shape], for_matcher: bool) -> None:
        self._uses = uses
        self._for_matcher = for_matcher
        self._names: dict[Shape, str] = {}
        self._definitions: Schema = {}

    def write(self, root: Union) -> Schema:
        schema = self._union(root)
        if self._definitions:
            schema["$defs"] = self._definitions
        return schema

    def _union(self, union: Union) -> Schema:
        if union.is_any:
            return {}
        options = [self._use(shape) for shape in union.writable_shapes()]
        if len(options) == 1:
            return options[0]
        if all("enum" in option for option in options):
            return {"enum": [value for option in options for value in option["enum"]]}
        return {"anyOf": options}

    def _member(self, union: Union) -> Schema | bool:
        return self._union(union) if union.is_writable() else False

    def _use(self, shape: Shape) -> Schema:
        """A shape that is used twice, as every recursive one is, becomes a definition."""
        if self._uses[shape] == 1 or shape.kind in ("null", "boolean"):
            return self._shape(shape)
        if shape not in self._names:
            self._names[shape] = f"d{len(self._names)}"
            self._definitions[self._names[shape]] = self._shape(shape)
        return {"$ref": f"#/$defs/{self._names[shape]}"}

    def _shape(self, shape: Shape) -> Schema:
        if shape.constants is not None:
            return {"enum": shape.constants}
        if shape.kind == "array":
            return self._array(shape)
        if shape.kind == "object":
            return self._object(shape)
        return _scalar_schema(shape, in_rust_syntax=self._for_matcher)

    def _array(self, shape: Shape) -> Schema:
        most = shape.most_items()
        schema: Schema = {"type": "array"}
        prefix = shape.prefix[:most]
        if prefix:
            schema["prefixItems"] = [self._union(item) for item in prefix]
        if shape.others.is_writable() and not shape.others.is_any:
            schema["items"] = self._union(shape.others)
        return schema | _counts(replace(shape, most=most))

    def _object(self, shape: Shape) -> Schema:
        listed = shape.properties if shape.writes_unlisted_keys() else shape.writable_properties()
        schema: Schema = {"type": "object"}
        if listed:
            schema["properties"] = {key: self._member(member) for key, member in listed.items()}
        needed = shape.always_written()
        if needed:
            schema["required"] = [key for key in listed if key in needed]
        patterned: Schema = {
            pattern: self._union(member) for pattern, member in shape.writable_patterned().items()
        }
        others: Schema | bool = False
        if shape.writes_others():
            others = self._union(shape.others) or True
        if self._for_matcher:
            patterned = {llguidance_pattern(pattern): member for pattern, member in patterned.items()}
            if listed and others is not False:
                # As an additional key, llguidance would allow a listed one in another spelling: "\u0061".
                patterned[_pattern_for_other_keys(listed)] = others
                others = False
        if patterned:
            schema["patternProperties"] = patterned
        schema["additionalProperties"] = others
        return schema | _counts(shape)


def _pattern_for_other_keys(listed: Collection[str]) -> str:
    pattern = f"^{write_regex(other_keys(listed))}$"
    if any('"' in key or "\\" in key for key in listed):
        return llguidance_pattern(pattern)  # which is slow, and mends only classes that lack those two
    return pattern


def _scalar_schema(shape: Shape, in_rust_syntax: bool = True) -> Schema:
    schema: Schema = {"type": shape.kind, **_counts(shape)}
    low, high = shape.interval.low, shape.interval.high
    if low:
        schema["exclusiveMinimum" if low.exclusive else "minimum"] = json_number(low.value)
    if high:
        schema["exclusiveMaximum" if high.exclusive else "maximum"] = json_number(high.value)
    patterns = map(llguidance_pattern, shape.patterns) if in_rust_syntax else shape.patterns
    rules: list[tuple[str, Any]] = [("pattern", pattern) for pattern in patterns]
    rules += [("format", name) for name in shape.formats]
    rules += [("multipleOf", json_number(multiple)) for multiple in shape.multiples]
    for keyword, value in rules:
        if keyword in schema:
            schema.setdefault("allOf", []).append({keyword: value})
        else:
            schema[keyword] = value
    return schema


def _counts(shape: Shape) -> Schema:
    counts = {}
    if shape.least:
        counts[COUNT_KEYWORDS[shape.kind][0]] = shape.least
    if shape.most is not None:
        counts[COUNT_KEYWORDS[shape.kind][1]] = shape.most
    return counts


@cache
def _spacing() -> Schema:
    """At most one space after a comma or colon, and no other whitespace, so that a model cannot ramble.

    Old llguidance lets a `whitespace_pattern` repeat without bound, and reads separators as plain text.
    """
    optional = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    if Probe({"type": "array", "x-guidance": optional}).matches(json.dumps([1, 2], separators=(",", ":"))):
        return optional
    return optional | {"item_separator": ", ", "key_separator": ": "}
