"""The patterns that llguidance 0.7 misreads. TensorRT-LLM pins that version.

Where a pattern has a literal character that JSON escapes, that version forgets what follows the literal text.
So `^C:\\\\.+$` allows only `C:\\`. No other spelling of the pattern avoids this.
"""

from __future__ import annotations

import json
import re
from functools import cache

from engine.constraints.expressions import (
    Alternation,
    Characters,
    Concatenation,
    Expression,
    Repetition,
    Text,
)
from engine.constraints.probes import Probe
from engine.constraints.regex import read_schema_pattern
from engine.errors import RequestRejected

MISREAD = (
    "cannot be enforced by this llguidance version, which misreads a quote, backslash or line break in it"
)

_MAY_SPELL_AN_ESCAPE = re.compile(r'["\x00-\x1f]|\\[\\afnrtvxuU]')


def is_misread(pattern: str) -> bool:
    """Whether the installed llguidance may misread a schema's `pattern`."""
    if not _MAY_SPELL_AN_ESCAPE.search(pattern) or not _has_the_fault():
        return False
    try:
        return _goes_on_after_escape(read_schema_pattern(pattern, whole=True))
    except RequestRejected:  # It has syntax that only llguidance reads, so there is no telling.
        return True


def needs_escape(text: str) -> bool:
    return json.dumps(text, ensure_ascii=False) != f'"{text}"'


@cache
def _has_the_fault() -> bool:
    return not Probe({"type": "string", "pattern": '^".$'}).matches(json.dumps('"a'))


def _goes_on_after_escape(expression: Expression) -> bool:
    if isinstance(expression, Repetition):
        return _goes_on_after_escape(expression.part)
    if isinstance(expression, Concatenation):
        after_escape = False
        for part in expression.parts:
            if after_escape and not isinstance(part, Text):
                return True
            after_escape = after_escape or _has_literal_escape(part)
    if isinstance(expression, Concatenation | Alternation):
        return any(map(_goes_on_after_escape, expression.parts))
    return False


def _has_literal_escape(expression: Expression) -> bool:
    """Whether llguidance may fold a character that JSON escapes into the literal text around it."""
    if isinstance(expression, Text):
        return needs_escape(expression.value)
    if isinstance(expression, Characters):
        first = expression.ranges[0][0]
        return expression.ranges == ((first, first),) and needs_escape(chr(first))
    if isinstance(expression, Repetition):
        return expression.least == expression.most and _has_literal_escape(expression.part)
    if isinstance(expression, Concatenation | Alternation):
        return any(map(_has_literal_escape, expression.parts))
    return False
