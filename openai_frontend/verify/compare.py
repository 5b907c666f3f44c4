"""Judging one answer against the expected one, by whatever both have: logprobs, tokens or text."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal

from openai_frontend.models.text import Tokenizer
from openai_frontend.verify.answers import GreedyAnswer

# The difference that is reported for a logprob that is NaN, infinite or missing. JSON has no infinity.
INCOMPARABLE = 9999.0
MAX_TOKENS_IN_CHARACTER = 4  # one for each byte of UTF-8
SHOWN_CHARACTERS = 20  # of a text, from where it diverges

ComparedBy = Literal["logprobs", "tokens", "text"]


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
    compared_by: ComparedBy
    tokens: int  # positions compared
    agreeing: int
    near_ties: int
    largest_logprob_difference: float | None
    mean_logprob_difference: float | None
    first_divergence: Divergence | None  # the first that is no near tie, or else the first near tie


class Judge:
    def __init__(self, tokenizer: Tokenizer, tolerance: Tolerance) -> None:
        self._tokenizer = tokenizer
        self._tolerance = tolerance
        self._special_texts = [tokenizer.decode([token]) for token in tokenizer.special_ids]

    def compare(self, got: GreedyAnswer, expected: GreedyAnswer, *, followed: bool = False) -> Verdict:
        """`followed` says that `expected` was computed along the tokens of `got`.

        Otherwise the two continue different texts after a divergence, and the comparison ends there.
        """
        if not got.token_ids or not expected.token_ids:
            return self._compare_text(got, expected)

        divergences: list[Divergence] = []
        differences = _prompt_differences(got, expected)
        count = 0
        for position, wanted in enumerate(expected.token_ids):
            count += 1
            if position >= len(got.token_ids):  # The output ended early.
                divergences.append(self._divergence(expected, position, None, ""))
                break
            token = got.token_ids[position]
            if got.logprobs and expected.logprobs:
                differences += _position_differences(got.logprobs[position], expected.logprobs[position])
            if token != wanted:
                spelling = self._tokenizer.decode([token])
                divergences.append(self._divergence(expected, position, token, spelling))
                if not followed:
                    break

        compared_by: ComparedBy = "logprobs" if differences else "tokens"
        return self._verdict(got, compared_by, count, divergences, differences)

    def _compare_text(self, got: GreedyAnswer, expected: GreedyAnswer) -> Verdict:
        """Expected tokens must spell the whole output. An expected text need only be its start."""
        must_be_whole = bool(expected.token_ids)
        if not expected.token_ids:
            expected = replace(expected, token_ids=self._tokenizer.encode(expected.text, False))
        ids = expected.token_ids
        text = self._normalize(got.text)

        matched = ""
        for position in range(len(ids)):
            expected_text = self._normalize(self._tokenizer.decode(ids[: position + 1]))
            if text.startswith(expected_text):
                matched = expected_text
                runs_on = must_be_whole and position == len(ids) - 1 and text != expected_text
                if not runs_on:
                    continue
            start, token = self._find_alternative(expected, position, text, matched)
            shown = text[len(matched) :][:SHOWN_CHARACTERS]
            divergence = self._divergence(expected, start, token, shown)
            return self._verdict(got, "text", start + 1, [divergence], [])
        return self._verdict(got, "text", len(ids), [], [])

    def _find_alternative(
        self, expected: GreedyAnswer, position: int, text: str, matched: str
    ) -> tuple[int, int | None]:
        """Where `text` left the expected tokens, and the likeliest alternative that explains it, if any.

        The texts first differ at `position`, but the tokens may differ a little earlier: " the" is the
        start of " there", and a token that holds half a character gives no text.
        """
        first = max(0, position - MAX_TOKENS_IN_CHARACTER + 1)
        end = min(position + 1, len(expected.logprobs))
        candidates: list[tuple[float, int, int]] = []
        for start in range(first, end):
            logprobs = expected.logprobs[start]
            wanted = expected.token_ids[start]
            for token in logprobs.keys() - {wanted}:
                if self._explains([*expected.token_ids[:start], token], text, matched):
                    candidates.append((logprobs[wanted] - logprobs[token], start, token))
        if not candidates:
            return position, None
        _, start, token = min(candidates)
        return start, token

    def _explains(self, ids: list[int], text: str, matched: str) -> bool:
        """Whether `ids` spell all of `text`, or more of its start than `matched` does."""
        decoded = self._tokenizer.decode(ids)
        spelled = self._normalize(decoded)
        if spelled == text:
            return True
        if not text.startswith(spelled):
            return False
        length = len(spelled)
        next_character = text[length]
        if decoded.endswith("\ufffd") and not next_character.isascii():
            length += 1  # The last token may hold the first bytes of that character.
        return length > len(matched)

    def _normalize(self, text: str) -> str:
        """Remove what backends differ in: special tokens, a leading space, and a character cut short."""
        for special in self._special_texts:
            text = text.replace(special, "")
        return text.lstrip(" ").rstrip("\ufffd")

    def _divergence(self, expected: GreedyAnswer, position: int, token: int | None, got: str) -> Divergence:
        wanted = expected.token_ids[position]
        gap = None
        if expected.logprobs and token is not None:
            logprobs = expected.logprobs[position]
            if token in logprobs:
                gap = _difference(logprobs[wanted], logprobs[token])
        near_tie = gap is not None and gap <= self._tolerance.tie
        return Divergence(position, self._tokenizer.decode([wanted]), got, gap, near_tie)

    def _verdict(
        self,
        got: GreedyAnswer,
        compared_by: ComparedBy,
        count: int,
        divergences: list[Divergence],
        differences: list[float],
    ) -> Verdict:
        wrong = [divergence for divergence in divergences if not divergence.near_tie]
        first_divergence = None
        if wrong:
            first_divergence = wrong[0]
        elif divergences:
            first_divergence = divergences[0]

        largest = None
        mean = None
        close_enough = True
        if differences:
            largest = max(differences)
            mean = sum(differences) / len(differences)
            close_enough = largest <= self._tolerance.largest and mean <= self._tolerance.mean

        return Verdict(
            prompt=got.prompt,
            passed=close_enough and not wrong,
            compared_by=compared_by,
            tokens=count,
            agreeing=count - len(divergences),
            near_ties=len(divergences) - len(wrong),
            largest_logprob_difference=largest,
            mean_logprob_difference=mean,
            first_divergence=first_divergence,
        )


def _position_differences(got: dict[int, float], expected: dict[int, float]) -> list[float]:
    shared = got.keys() & expected.keys()
    if not shared:
        return [INCOMPARABLE]
    return [_difference(got[token], expected[token]) for token in shared]


def _prompt_differences(got: GreedyAnswer, expected: GreedyAnswer) -> list[float]:
    if not got.prompt_logprobs or not expected.prompt_logprobs:
        return []
    if len(got.prompt_logprobs) != len(expected.prompt_logprobs):  # The tokenizers differ.
        return [INCOMPARABLE]
    return list(map(_difference, got.prompt_logprobs, expected.prompt_logprobs))


def _difference(one: float, other: float) -> float:
    difference = abs(one - other)
    if not math.isfinite(difference):
        return INCOMPARABLE
    return difference
