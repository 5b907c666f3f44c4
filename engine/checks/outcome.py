"""Running checks, and what came of each."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from engine.checks.errors import CheckFailed, CheckSkipped, CheckTimedOut
from engine.checks.probe import Probe
from engine.errors import EngineError, EngineUnavailable
from engine.protocol import Feature


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    run: Callable[[Probe], Awaitable[str]]  # returns what it saw, or raises `CheckFailed` or `CheckSkipped`
    feature: Feature | None = None  # the check is skipped unless the engine claims this


@dataclass(frozen=True, slots=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str  # what was seen, or why the check was skipped


async def run_check(check: Check, probe: Probe) -> Outcome:
    """Run one check at a time: each expects the engine to have no requests but its own."""
    if probe.engine_lost:
        return Outcome(check.name, "skipped", "The engine stopped answering during an earlier check.")
    try:
        if check.feature is not None:
            probe.skip_without(check.feature)
        if check.name in probe.excused:
            raise CheckSkipped(probe.excused[check.name])
        return Outcome(check.name, "passed", await check.run(probe))
    except CheckSkipped as reason:
        return Outcome(check.name, "skipped", str(reason))
    except CheckFailed as failure:
        probe.engine_lost = isinstance(failure, CheckTimedOut)
        return Outcome(check.name, "failed", str(failure))
    except EngineError as error:
        probe.engine_lost = isinstance(error, EngineUnavailable)
        return Outcome(check.name, "failed", f"The engine failed a valid request: {error}")
