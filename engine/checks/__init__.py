"""Checks that a running engine keeps the promises of `engine.protocol`, whatever model it holds.

`openai-frontend verify` and the conformance tests both run them. A check sends requests through a
`Probe`, and ends in one of three ways:

- It passes, having seen the effect that it looks for.
- It fails, having seen something that no correct engine does.
- It is skipped with a reason: the engine lacks the feature, or this model cannot show the effect.

In 16 bits, a token's logits depend on what else is in the batch. So no check needs one particular pair
of requests to agree. It reads one reply, or counts over many, or moves on to another prompt.
"""

from engine.checks.catalog import CHECKS, DISRUPTIVE_CHECKS
from engine.checks.outcome import Check, Outcome, run_check
from engine.checks.probe import Probe

__all__ = ["CHECKS", "DISRUPTIVE_CHECKS", "Check", "Outcome", "Probe", "run_check"]
