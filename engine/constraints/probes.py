"""Asking llguidance about one small schema. Its regexes run in linear time, whatever a client sends."""

from __future__ import annotations

import json
import re
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

NO_OUTPUT = "it allows no output"

# Places in the generated grammar, which no client has seen.
_PLACES = re.compile(r"at \d+\(\d+\): |failed to compile JSON schema: |json-schema:\S*")


@cache
def byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def failure(matcher: LLMatcher) -> str:
    """Why the matcher is in error, in one line."""
    message = matcher.get_error()
    if message.startswith("NoExtension"):
        return NO_OUTPUT
    reason = re.search(r"^error: (.*)", message, re.MULTILINE)
    line = reason[1] if reason else message.partition("\n")[0]
    return _PLACES.sub("", line)[:160].rstrip(".: ")


class Probe:
    """One schema, compiled by llguidance."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._matcher = LLMatcher(byte_tokenizer(), f"start: %json {json.dumps(schema)}", log_level=0)
        if not self._matcher.is_error():
            self._matcher.compute_bitmask()  # which finds a language with nothing in it
        # Why the schema does not compile, or "" if it does.
        self.problem = failure(self._matcher) if self._matcher.is_error() else ""
        self.allows_nothing = self.problem == NO_OUTPUT or "Unsatisfiable" in self.problem

    def matches(self, text: str) -> bool:
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


class Probes:
    """Compiles each distinct schema once, for the reading of one client's schema."""

    def __init__(self) -> None:
        self._known: dict[str, Probe] = {}

    def of(self, schema: dict[str, Any]) -> Probe:
        key = json.dumps(schema)
        if key not in self._known:
            self._known[key] = Probe(schema)
        return self._known[key]

    def allows_string(self, keyword: str, rule: str, value: str) -> bool:
        """Whether the value has this `pattern` or `format`."""
        return self.of({"type": "string", keyword: rule}).matches(json.dumps(value, ensure_ascii=False))
