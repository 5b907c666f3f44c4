"""The verdicts as a table or as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from openai_frontend.verify.compare import Divergence, Tolerance, Verdict

VERSION = 1
HEADINGS = ("", "Prompt", "Tokens agree", "Largest diff", "Mean diff", "First divergence")


@dataclass(frozen=True)
class Report:
    model: str
    engine: str
    against: str  # the reference model, or the file of known answers
    dtype: str  # that the tolerance suits
    tolerance: Tolerance
    notes: list[str]
    prompts: list[Verdict]

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.prompts)

    def as_json(self) -> str:
        return json.dumps(
            {"version": VERSION, "passed": self.passed, **self._totals(), **asdict(self)}, indent=2
        )

    def as_table(self) -> str:
        rows = [HEADINGS, *map(_row, self.prompts)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        totals, tolerance = self._totals(), self.tolerance
        largest = totals["largest_logprob_difference"]
        failures = sum(not verdict.passed for verdict in self.prompts)
        return "\n".join(
            [
                f"{self.model} on the {self.engine} engine, against {self.against}",
                "",
                *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
                "",
                f"Tolerance for {self.dtype}: largest difference {tolerance.largest:g}, "
                f"mean {tolerance.mean:g}, near tie {tolerance.tie:g}",
                *(f"Note: {note}" for note in self.notes),
                f"{'PASSED' if self.passed else f'FAILED on {failures} of {len(self.prompts)} prompts'}: "
                f"{totals['agreeing']} of {totals['tokens']} tokens agree, {totals['near_ties']} near ties"
                + ("" if largest is None else f", largest logprob difference {largest:.6f}"),
            ]
        )

    def _totals(self) -> dict[str, float | None]:
        differences = [verdict.largest_logprob_difference for verdict in self.prompts]
        return {
            "tokens": sum(verdict.tokens for verdict in self.prompts),
            "agreeing": sum(verdict.agreeing for verdict in self.prompts),
            "near_ties": sum(verdict.near_ties for verdict in self.prompts),
            "largest_logprob_difference": max(
                (each for each in differences if each is not None), default=None
            ),
        }


def _row(verdict: Verdict) -> tuple[str, ...]:
    prompt = ascii(verdict.prompt)  # so that columns line up, on any terminal
    differences = (verdict.largest_logprob_difference, verdict.mean_logprob_difference)
    return (
        "ok" if verdict.passed else "FAIL",
        prompt if len(prompt) <= 32 else f"{prompt[:29]}...",
        f"{verdict.agreeing}/{verdict.tokens}",
        *("-" if value is None else f"{value:.6f}" for value in differences),
        _describe(verdict.first_divergence),
    )


def _describe(divergence: Divergence | None) -> str:
    if divergence is None:
        return "-"
    gap = "" if divergence.gap is None else f" ({'near tie, ' * divergence.near_tie}gap {divergence.gap:.4f})"
    return f"token {divergence.position}: {divergence.got!a} for {divergence.expected!a}{gap}"
