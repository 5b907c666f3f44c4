"""Vetting a constraint before any engine sees it. Everything here may block, so call it in a thread."""

from __future__ import annotations

from llguidance import LLTokenizer

from engine.constraints.matcher import build_matchers
from engine.constraints.regex import choice_regex
from engine.constraints.schema import relax_schema
from engine.protocol import Constraint

__all__ = ["check_constraint", "choice_regex", "relax_schema"]


def check_constraint(constraint: Constraint) -> None:
    """Raise `RequestRejected` if the constraint is malformed, too complex, or cannot be enforced."""
    build_matchers(constraint, LLTokenizer("byte", slices=[]))
