"""From the engine's results to our steps.

A result is one object, mutated, whose lists hold everything so far. Only what lies past our cursor is read,
so a token costs the same however long the output is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import EngineError
from engine.protocol import FinishReason, Request, Step, TokenLogprobs

# OpenAI's logprob for a token that is not among the 20 likeliest. Release 1.2 scores no such token.
NOT_IN_TOP = -9999.0

Scores = Mapping[int, Any]  # the library's `Logprob` objects at one position, by token id


class ResultReader:
    """Reads the responses to one submission."""

    __slots__ = ("_alternatives", "_cursor", "_end_id", "_ending_ids", "_max_tokens", "_request")

    def __init__(self, request: Request, ending_ids: frozenset[int], end_id: int) -> None:
        self._request = request
        self._ending_ids = ending_ids
        self._end_id = end_id
        self._max_tokens = request.sampling.max_tokens
        self._alternatives = request.sampling.logprobs
        self._cursor = 0  # tokens that have been read

    def read(self, result: Any) -> Step | None:
        """What the latest response added, if anything."""
        output = result.outputs[0]
        start = self._cursor
        ids: list[int] = output.token_ids[start : self._max_tokens]
        finish: FinishReason | None = None
        # The engine may run past a stop id, or report "length" for one in the last position.
        if not self._ending_ids.isdisjoint(ids):
            self._cut_after_ending_id(ids)
            finish = "stop"
        elif start + len(ids) == self._max_tokens:
            finish = "length"
        elif result.finished:
            finish = self._early_finish(result, ids)
        elif not ids:
            return None
        self._cursor = start + len(ids)

        step = Step(ids, finish)
        if self._alternatives is not None:
            entries = (output.logprobs or [])[start : self._cursor]
            step.logprobs = _score_output(ids, entries, self._alternatives)
        if start == 0:
            self._add_prompt_fields(step, result)
        return step

    def _cut_after_ending_id(self, ids: list[int]) -> None:
        for index, token in enumerate(ids):
            if token in self._ending_ids:
                del ids[index + 1 :]
                return

    def _early_finish(self, result: Any, ids: list[int]) -> FinishReason:
        """Why the engine ended before `max_tokens` with no ending id. Appends one that it left out."""
        output = result.outputs[0]
        if output.finish_reason == "length":
            return "length"
        if output.finish_reason != "stop":
            reason = getattr(result, "error", None) or output.finish_reason
            raise EngineError(f"TensorRT-LLM ended the request early: {reason}")

        omitted = output.stop_reason
        if omitted is None:
            omitted = self._end_id
        was_scored = len(output.logprobs or ()) > len(output.token_ids)
        if omitted in self._ending_ids and (self._alternatives is None or was_scored):
            ids.append(omitted)
        return "stop"

    def _add_prompt_fields(self, step: Step, result: Any) -> None:
        prompt = self._request.prompt_ids
        cached_tokens = getattr(result, "cached_tokens", 0) or 0
        step.cached_tokens = min(cached_tokens, len(prompt))
        alternatives = self._request.sampling.prompt_logprobs
        if alternatives is not None:
            entries = result.outputs[0].prompt_logprobs or []
            step.prompt_logprobs = _score_prompt(prompt, entries, alternatives)


def _score_output(ids: Sequence[int], entries: Sequence[Scores], alternatives: int) -> list[TokenLogprobs]:
    if len(entries) < len(ids):
        raise EngineError("TensorRT-LLM returned fewer log-probabilities than tokens.")
    return [_score(token, entry, alternatives) for token, entry in zip(ids, entries, strict=True)]


def _score_prompt(prompt: Sequence[int], entries: Sequence[Scores], alternatives: int) -> list[TokenLogprobs]:
    """Entry i scores token i + 1. Callers add these up, so a gap fails the request and gets no marker."""
    # The last entry, which scores the first output token, is left over.
    pairs = list(zip(prompt[1:], entries, strict=False))
    if len(pairs) < len(prompt) - 1 or any(token not in entry for token, entry in pairs):
        raise EngineError("TensorRT-LLM did not score every token of the prompt.")
    return [_score(token, entry, alternatives) for token, entry in pairs]


def _score(token: int, entry: Scores, alternatives: int) -> TokenLogprobs:
    logprob = NOT_IN_TOP
    if token in entry:
        logprob = entry[token].logprob
    if not alternatives:
        return TokenLogprobs(logprob)
    # A token that a constraint or a bias ruled out can be listed at minus infinity, which JSON cannot carry.
    top = [(other, score.logprob) for other, score in entry.items() if score.logprob > NOT_IN_TOP]
    top.sort(key=lambda pair: -pair[1])
    return TokenLogprobs(logprob, tuple(top[:alternatives]))
