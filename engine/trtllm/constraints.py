"""Checking a constraint before the engine sees it.

The engine compiles grammars inside its step, where a bad one may fail every running request.
"""

from __future__ import annotations

import asyncio
import json
import re
from importlib import import_module
from itertools import chain

from engine.errors import RequestRejected
from engine.protocol import Constraint

MAX_CHARACTERS = 1 << 20
# xgrammar follows nesting and references by recursion, and a stack overflow ends the process.
MAX_NESTING = 128
MAX_REFERENCE_LEVELS = 4000
REMEMBERED = 64  # good constraints, since an agent sends the same ones at every turn

_XGRAMMAR_READERS = {
    "json_schema": "from_json_schema",
    "regex": "from_regex",
    "grammar": "from_ebnf",
    "structural_tag": "from_structural_tag",
}
_LOG_PREFIX = re.compile(r"\[\d\d:\d\d:\d\d\] \S+:\d+: ")  # xgrammar's time and source line


class ConstraintChecker:
    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._good: dict[Constraint, None] = {}  # least recently used first

    async def check(self, constraint: Constraint) -> None:
        """Raises `RequestRejected` for one that the engine's own library cannot read."""
        if len(constraint.source) > MAX_CHARACTERS:
            raise RequestRejected(f"The {constraint.kind} is longer than {MAX_CHARACTERS} characters.")
        if constraint not in self._good:
            try:
                await asyncio.to_thread(_parse, constraint, self._backend)
            except (RuntimeError, ValueError, TypeError) as error:
                reason = " ".join(_LOG_PREFIX.sub("", str(error)).split())[:300]
                raise RequestRejected(f"The {constraint.kind} cannot be enforced: {reason}") from error
        self._good.pop(constraint, None)
        self._good[constraint] = None
        if len(self._good) > REMEMBERED:
            del self._good[next(iter(self._good))]


def _parse(constraint: Constraint, backend: str | None) -> None:
    if constraint.kind in ("json_schema", "structural_tag"):
        _check_depth(json.loads(constraint.source))
    if backend == "llguidance":
        _parse_with_llguidance(constraint)
    else:
        getattr(import_module("xgrammar").Grammar, _XGRAMMAR_READERS[constraint.kind])(constraint.source)


def _check_depth(document: object) -> None:
    """A descent follows each distinct reference at most once, from no deeper than where it is written."""
    references: dict[str, int] = {}
    level = [document]
    for depth in range(1, MAX_NESTING + 1):
        objects = [node for node in level if isinstance(node, dict)]
        references |= {node["$ref"]: depth for node in objects if isinstance(node.get("$ref"), str)}
        groups = [node.values() for node in objects], [node for node in level if isinstance(node, list)]
        level = [child for group in chain(*groups) for child in group if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"it nests more than {MAX_NESTING} levels deep")
    if sum(references.values()) > MAX_REFERENCE_LEVELS:
        raise ValueError(f"its {len(references)} different $ref targets are too many")


def _parse_with_llguidance(constraint: Constraint) -> None:
    matcher = import_module("llguidance").LLMatcher
    if constraint.kind == "regex":
        grammar = matcher.grammar_from_regex(constraint.source)
    else:
        grammar = matcher.grammar_from_json_schema(json.loads(constraint.source))
    if problem := matcher.validate_grammar(grammar):
        raise ValueError(problem)
