"""What a tool's JSON schema says about its parameters.

The caller tidies the schema first: types have JSON Schema's own names, and each reference is `#/$defs/NAME`.
Otherwise it is the client's, so any keyword may hold anything.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

Schema = Mapping[str, Any]

MAX_BRANCHES = 256  # subschemas looked at to answer one question
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_IMPLIED = {"properties": "object", "items": "array", "pattern": "string", "maxLength": "string"}


def _definition_name(node: Schema, root: Any) -> str | None:
    """The name in `root`'s `$defs` that a subschema refers to, if any."""
    reference = node.get("$ref")
    definitions = root.get("$defs")
    if not isinstance(reference, str) or not isinstance(definitions, Mapping):
        return None
    name = reference.removeprefix("#/$defs/")
    if name == reference or name not in definitions:
        return None
    return name


def _parts(node: Schema, root: Any, keywords: tuple[str, ...] = ("anyOf", "oneOf", "allOf")) -> list[Any]:
    parts = []
    name = _definition_name(node, root)
    if name is not None:
        parts.append(root["$defs"][name])
    for keyword in keywords:
        parts += listed(node.get(keyword))[:MAX_BRANCHES]
    return parts


def _branches(schema: Any, root: Any, parts: Callable[[Schema, Any], list[Any]] = _parts) -> Iterator[Schema]:
    """The schema, and each one that it refers to or combines."""
    queue = [schema]
    seen = set()
    for node in queue:
        if isinstance(node, Mapping) and id(node) not in seen:
            seen.add(id(node))
            yield node
            queue += parts(node, root)[: MAX_BRANCHES - len(queue)]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def choices(node: Schema) -> list[Any]:
    if "const" in node:
        return [node["const"]]
    return listed(node.get("enum"))


def fits(value: Any, kind: str) -> bool:
    own = _TYPE_OF.get(type(value), "null")
    return own == kind or (own == "integer" and kind == "number")


def types(schema: Any, root: Any) -> frozenset[str]:
    """The types that a value may have. Empty when the schema does not say."""
    found: set[str] = set()
    for node in _branches(schema, root):
        declared = node.get("type")
        names = [name for name in listed(declared) or [declared] if isinstance(name, str)]
        found.update(names)
        if not names:
            found.update(_TYPE_OF.get(type(value), "null") for value in choices(node))
            found.update(name for keyword, name in _IMPLIED.items() if keyword in node)
    return frozenset(found.intersection(TYPES))


def properties(schema: Any, root: Any) -> dict[str, Any]:
    """Each listed parameter's schema. One that several branches list may follow any of them."""
    found: dict[str, list[Any]] = {}
    for node in _branches(schema, root):
        members = node.get("properties")
        if isinstance(members, Mapping):
            for key, member in members.items():
                found.setdefault(key, []).append(member)
    return {key: _any_of(options) for key, options in found.items()}


def _any_of(options: list[Any]) -> Any:
    if len(options) == 1:
        return options[0]
    return {"anyOf": options}


def required(schema: Any, root: Any) -> set[str]:
    keys: set[str] = set()
    for node in _branches(schema, root, partial(_parts, keywords=("allOf",))):
        keys.update(key for key in listed(node.get("required")) if isinstance(key, str))
    return keys


def unlisted(schema: Any, root: Any) -> Any:
    """The schema of parameters that are not listed: None when nothing is said, False when there are none."""
    for node in _branches(schema, root):
        if "additionalProperties" in node:
            return node["additionalProperties"]
    return None


def _options(node: Schema, root: Any) -> list[Any]:
    """What a schema stands for, if it says nothing of its own."""
    if "type" in node or "properties" in node or len(listed(node.get("allOf"))) > 1:
        return []
    return _parts(node, root)


def alternatives(schema: Any, root: Any) -> list[tuple[str, Schema]]:
    """Each type that a value may have, with the schema that then describes it. Empty for any value."""
    found: list[tuple[str, Schema]] = []
    for node in _branches(schema, root, _options):
        if _options(node, root):
            continue
        kinds = types(node, root)
        if not kinds:
            return []
        values = choices(node)
        for kind in TYPES:
            has_value = not values or any(fits(value, kind) for value in values)
            if kind in kinds and has_value:
                found.append((kind, {**node, "type": kind}))
    return found


def standalone(schema: Schema, root: Any) -> dict[str, Any]:
    """A part of `root`, with the definitions that it uses."""
    result = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
    definitions: dict[str, Any] = {}
    pending: list[Any] = [result]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, Mapping):
            pending += node.values()
            name = _definition_name(node, root)
            if name is not None and name not in definitions:
                definitions[name] = root["$defs"][name]
                pending.append(definitions[name])
    if definitions:
        result["$defs"] = definitions
    return result
