"""Judging one answer against the expected one, by whatever both have: logprobs, tokens or text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from openai_frontend.models.text import Tokenizer
from openai_frontend.verify.answers import Answer

NONSENSE = 9999.0  # the difference when a logprob is NaN, infinite or missing; JSON can hold it
CHARACTER_TOKENS = 4  # a character spans at most this many


@dataclass(frozen=True)
class Tolerance:
    largest: float  # difference of any one logprob
    mean: float  # difference over a prompt's logprobs
    tie: float  # how much less likely than the expected token another may be, and still be right

    @classmethod
    def of(cls, largest: float) -> Tolerance:
        return cls(largest, largest / 5, largest / 2)


TOLERANCES = MappingProxyType(
    {"float32": Tolerance.of(0.001), "float16": Tolerance.of(0.3), "bfloat16": Tolerance.of(1.0)}
)


@dataclass(frozen=True)
class Divergence:
    position: int  # in the output's tokens, from 0
    expected: str
    got: str
    gap: float | None  # the expected token's logprob less that of the one given, if known
    near_tie: bool


@dataclass(frozen=True)
class Verdict:
    prompt: str
    passed: bool
    compared_by: Literal["logprobs", "tokens", "text"]
    tokens: int  # positions compared
    agreeing: int
    near_ties: int
    largest_logprob_difference: float | None
    mean_logprob_difference: float | None
    first_divergence: Divergence | None  # the first that is no near tie, or else the first near tie


class Judge:
    def __init__(self, tokenizer: Tokenizer, tolerance: Tolerance) -> None:
        self._tokenizer, self._tolerance = tokenizer, tolerance
        self._specials = [text for token in tokenizer.special_ids if (text := tokenizer.decode([token]))]

    def compare(self, got: Answer, expected: Answer, *, followed: bool = False) -> Verdict:
        """Unless `expected` has `followed` the given tokens, nothing after a divergence can be compared."""
        if not (got.token_ids and expected.token_ids):
            return self._by_text(got, expected)
        divergences: list[Divergence] = []
        differences = _prompt_differences(got, expected)
        count = 0
        for position, wanted in enumerate(expected.token_ids):
            count += 1
            token = got.token_ids[position] if position < len(got.token_ids) else None
            if token is not None and got.logprobs and expected.logprobs:
                ours, theirs = got.logprobs[position], expected.logprobs[position]
                shared = [_difference(ours[rival], theirs[rival]) for rival in ours.keys() & theirs.keys()]
                differences += shared or [NONSENSE]
            if token != wanted:
                spelled = "" if token is None else self._tokenizer.decode([token])
                divergences.append(self._divergence(expected, position, token, spelled))
                if not followed:
                    break
        return self._verdict(got, "logprobs" if differences else "tokens", count, divergences, differences)

    def _by_text(self, got: Answer, expected: Answer) -> Verdict:
        """Expected tokens must give the whole text. Expected text alone need only be its start."""
        whole = bool(expected.token_ids)
        ids = expected.token_ids or self._tokenizer.encode(expected.text, False)
        text, matched = self._plain(got.text), ""
        for position in range(len(ids)):
            so_far = self._plain(self._tokenizer.decode(ids[: position + 1]))
            fits = text.startswith(so_far)
            matched = so_far if fits else matched
            if not fits or (whole and position == len(ids) - 1 and text != so_far):
                start, rival = self._rival(expected, position, text, matched)
                divergence = self._divergence(expected, start, rival, text[len(matched) :][:20], ids)
                return self._verdict(got, "text", start + 1, [divergence], [])
        return self._verdict(got, "text", len(ids), [], [])

    def _rival(self, expected: Answer, position: int, text: str, matched: str) -> tuple[int, int | None]:
        """Where the text left the expected tokens, and for which other, if one explains more of it.

        It may show only later, at `position`: " the" begins " there", and half a character is no text.
        """
        found: list[tuple[float, int, int]] = []
        for start in range(
            max(0, position - CHARACTER_TOKENS + 1), min(position + 1, len(expected.logprobs))
        ):
            scores, wanted = expected.logprobs[start], expected.token_ids[start]
            for rival in scores.keys() - {wanted}:
                raw = self._tokenizer.decode([*expected.token_ids[:start], rival])
                other = self._plain(raw)
                opens_character = raw.endswith("\ufffd") and not text[len(other) :][:1].isascii()
                goes_further = len(other) + opens_character > len(matched)
                if other == text or (text.startswith(other) and goes_further):
                    found.append((scores[wanted] - scores[rival], start, rival))
        return min(found)[1:] if found else (position, None)

    def _plain(self, text: str) -> str:
        """Less what backends differ in: special tokens, a leading space, and a character cut short."""
        for special in self._specials:
            text = text.replace(special, "")
        return text.lstrip(" ").rstrip("\ufffd")

    def _divergence(
        self, expected: Answer, position: int, token: int | None, got: str, ids: list[int] | None = None
    ) -> Divergence:
        wanted = (ids or expected.token_ids)[position]
        scores = expected.logprobs[position] if expected.logprobs else {}
        gap = _difference(scores[wanted], scores[token]) if token is not None and token in scores else None
        near_tie = gap is not None and gap <= self._tolerance.tie
        return Divergence(position, self._tokenizer.decode([wanted]), got, gap, near_tie)

    def _verdict(
        self,
        got: Answer,
        compared_by: Literal["logprobs", "tokens", "text"],
        count: int,
        divergences: list[Divergence],
        differences: list[float],
    ) -> Verdict:
        wrong = [divergence for divergence in divergences if not divergence.near_tie]
        largest, mean = max(differences, default=0.0), sum(differences) / max(1, len(differences))
        return Verdict(
            prompt=got.prompt,
            passed=not wrong and largest <= self._tolerance.largest and mean <= self._tolerance.mean,
            compared_by=compared_by,
            tokens=count,
            agreeing=count - len(divergences),
            near_ties=len(divergences) - len(wrong),
            largest_logprob_difference=largest if differences else None,
            mean_logprob_difference=mean if differences else None,
            first_divergence=next(iter(wrong or divergences), None),
        )


def _prompt_differences(got: Answer, expected: Answer) -> list[float]:
    if not (got.prompt_logprobs and expected.prompt_logprobs):
        return []
    if len(got.prompt_logprobs) != len(expected.prompt_logprobs):  # the tokenizers differ
        return [NONSENSE]
    return list(map(_difference, got.prompt_logprobs, expected.prompt_logprobs))


def _difference(one: float, other: float) -> float:
    return abs(one - other) if math.isfinite(one - other) else NONSENSE
