"""Validation against OpenAI's published OpenAPI document."""

import json
from functools import cache

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match


def _allow_nulls(node):
    """The document mixes in OpenAPI 3.0's `nullable`, which JSON Schema ignores."""
    if isinstance(node, list):
        return [_allow_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    converted = {key: _allow_nulls(value) for key, value in node.items() if key != "nullable"}
    return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted


@cache
def _components(shared):
    return _allow_nulls(json.loads((shared / "specs" / "openai-openapi.json").read_text())["components"])


def check_spec(shared, name, value):
    """Assert that a value is valid under the document's schema of that name."""
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components(shared)}
    error = best_match(Draft202012Validator(schema).iter_errors(value))
    assert error is None, f"{name} at {error.json_path}: {error.message[:500]}"
