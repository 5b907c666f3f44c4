"""From a constraint to llguidance's matcher, with its errors cut down to one line."""

from __future__ import annotations

import json
import re

from llguidance import LLMatcher, LLTokenizer

from engine.constraints.ebnf import read_ebnf
from engine.constraints.lark import Lark, Part
from engine.constraints.schema import enforceable_schema
from engine.constraints.structural_tag import read_structural_tag
from engine.errors import RequestRejected
from engine.protocol import Constraint

MAX_SOURCE_LENGTH = 1_000_000

_NAMES = {"json_schema": "JSON schema", "structural_tag": "structural tag"}


def build_matchers(constraint: Constraint, tokenizer: LLTokenizer) -> tuple[list[LLMatcher], list[str]]:
    """Matchers of which the output must satisfy one, and the fixed strings. Raises `RequestRejected`."""
    name = _NAMES.get(constraint.kind, constraint.kind)
    if len(constraint.source) > MAX_SOURCE_LENGTH:
        raise RequestRejected(f"The {name} is longer than {MAX_SOURCE_LENGTH} characters.")
    lark = Lark()
    try:
        grammars = lark.finish(_read(constraint, lark))
        grammars[0].encode()  # half a surrogate pair fails here
    except RecursionError:
        raise RequestRejected(f"The {name} nests too deeply.") from None
    except ValueError as error:  # not JSON, or not Unicode
        raise RequestRejected(f"The {name} is not valid: {str(error)[:200]}.") from None
    matchers = [LLMatcher(tokenizer, grammar, log_level=0) for grammar in grammars]
    for matcher in matchers:
        if not matcher.is_error():
            matcher.compute_bitmask()  # which finds a language with nothing in it
        if matcher.is_error():
            raise RequestRejected(f"The {name} cannot be enforced: {failure(matcher)}.")
    return matchers, lark.literals


def failure(matcher: LLMatcher) -> str:
    """The reason alone: llguidance adds places in the generated grammar, which no client has seen."""
    message = matcher.get_error()
    if message.startswith("NoExtension"):
        return "it allows no output"
    if "coerce_one_of" in message:
        return "the options of 'oneOf' may overlap; use 'anyOf'"
    reason = re.search(r"^error: (.*)", message, re.MULTILINE)
    line = reason[1] if reason else message.partition("\n")[0]
    return re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: |json-schema:\S*", "", line)[:200].rstrip(
        ".: "
    )


def _read(constraint: Constraint, lark: Lark) -> Part:
    if constraint.kind == "regex":
        return lark.regex(constraint.source)
    if constraint.kind == "grammar":
        return read_ebnf(constraint.source, lark)
    if constraint.kind == "json_schema":
        return lark.json(enforceable_schema(json.loads(constraint.source)))
    return read_structural_tag(json.loads(constraint.source), lark)
