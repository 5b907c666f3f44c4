"""What a tool's JSON schema says about its parameters. The schema is the client's, so it may be anything."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

MAX_BRANCHES = 256  # subschemas looked at to answer one question
MAX_DEPTH = 96
_DEFINITIONS = ("$defs", "definitions", "$id")
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_SYNONYMS = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}
_IMPLIED = {"properties": "object", "items": "array", "pattern": "string", "maxLength": "string"}


def resolve(root: Any, reference: Any) -> Any:
    """What a `$ref` points at within its own schema, or None. Nothing is ever fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, Mapping):
            return None
        node = node.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _parts(node: Schema, root: Any, keywords: tuple[str, ...] = ("anyOf", "oneOf", "allOf")) -> list[Any]:
    referred = [resolve(root, node["$ref"])] if "$ref" in node else []
    return referred + [part for keyword in keywords for part in listed(node.get(keyword))[:MAX_BRANCHES]]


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
    return [node["const"]] if "const" in node else listed(node.get("enum"))


def fits(value: Any, kind: str) -> bool:
    own = _TYPE_OF.get(type(value), "null")
    return own == kind or (own, kind) == ("integer", "number")


def types(schema: Any, root: Any) -> frozenset[str]:
    """The types that a value may have. Empty when the schema does not say."""
    found: set[str] = set()
    for node in _branches(schema, root):
        declared = node.get("type")
        names = [name for name in listed(declared) or [declared] if isinstance(name, str)]
        found.update(_SYNONYMS.get(name.lower(), name.lower()) for name in names)
        if not names:
            found.update(_TYPE_OF.get(type(value), "null") for value in choices(node))
            found.update(name for keyword, name in _IMPLIED.items() if keyword in node)
        if names and node.get("nullable") is True:
            found.add("null")
    return frozenset(found.intersection(TYPES))


def properties(schema: Any, root: Any) -> dict[str, Any]:
    """Each listed parameter's schema. One that several branches list may follow any of them."""
    found: dict[str, list[Any]] = {}
    for node in _branches(schema, root):
        if isinstance(members := node.get("properties"), Mapping):
            for key, member in members.items():
                found.setdefault(key, []).append(member)
    return {key: options[0] if len(options) == 1 else {"anyOf": options} for key, options in found.items()}


def required(schema: Any, root: Any) -> set[str]:
    nodes = _branches(schema, root, partial(_parts, keywords=("allOf",)))
    return {key for node in nodes for key in listed(node.get("required")) if isinstance(key, str)}


def unlisted(schema: Any, root: Any) -> Any:
    """The schema of parameters that are not listed: None when nothing is said, False when there are none."""
    nodes = _branches(schema, root)
    return next((node["additionalProperties"] for node in nodes if "additionalProperties" in node), None)


def _options(node: Schema, root: Any) -> list[Any]:
    """What a schema stands for, if it says nothing of its own."""
    own = "type" in node or "properties" in node or len(listed(node.get("allOf"))) > 1
    return [] if own else _parts(node, root)


def alternatives(schema: Any, root: Any) -> list[tuple[str, Schema]]:
    """Each type that a value may have, with the schema that then describes it. Empty for any value."""
    found: list[tuple[str, Schema]] = []
    for node in _branches(schema, root, _options):
        if _options(node, root):
            continue
        kinds, values = types(node, root), choices(node)
        if not kinds:
            return []
        for kind in TYPES:
            if kind in kinds and (not values or any(fits(value, kind) for value in values)):
                found.append((kind, {**node, "type": kind}))
    return found


def standalone(schema: Schema, root: Any) -> dict[str, Any]:
    """A copy of a part of `root` that carries everything it refers to."""
    references: list[str] = []

    def copy(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            return {} if isinstance(node, Mapping) else [] if isinstance(node, list) else node
        if isinstance(node, list):
            return [copy(item, depth + 1) for item in node]
        if not isinstance(node, Mapping):
            return node
        result = {
            key: copy(value, depth + 1) for key, value in node.items() if depth or key not in _DEFINITIONS
        }
        if isinstance(reference := node.get("$ref"), str):
            del result["$ref"]
            if reference not in references and len(references) < MAX_BRANCHES:
                references.append(reference)
            if reference in references:
                result["$ref"] = f"#/$defs/d{references.index(reference)}"
        return result

    result: dict[str, Any] = copy(schema, 0)
    for number, reference in enumerate(references):  # grows as definitions refer to others
        target = resolve(root, reference)
        result.setdefault("$defs", {})[f"d{number}"] = copy(target, 0) if isinstance(target, Mapping) else {}
    return result
