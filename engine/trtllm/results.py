"""From the engine's results to our steps.

A result is one object, mutated, whose lists hold everything so far. Only what lies past our cursor is read,
so a token costs the same however long the output is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import EngineError
from engine.protocol import FinishReason, Request, Step, TokenLogprobs

# OpenAI's value for a token that is not among the 20 likeliest, which is all that 1.2 can tell of one.
NOT_IN_TOP = -9999.0


class ResultReader:
    """Reads the responses to one submission."""

    __slots__ = ("_cursor", "_end_id", "_ending", "_first", "_limit", "_logprobs", "_request")

    def __init__(
        self, request: Request, ending: frozenset[int], end_id: int, limit: int, first: bool
    ) -> None:
        self._request = request
        self._ending = ending
        self._end_id = end_id
        self._limit = limit  # of tokens from this submission
        self._first = first  # the request's first step is still to come
        self._logprobs = request.sampling.logprobs
        self._cursor = 0

    def read(self, result: Any) -> Step | None:
        """What the latest response added, if anything."""
        output = result.outputs[0]
        start = self._cursor
        ids: list[int] = output.token_ids[start : self._limit]
        finish: FinishReason | None = None
        # The engine may run past a stop id, or call one in the last position "length".
        if not self._ending.isdisjoint(ids):
            del ids[next(index for index, token in enumerate(ids) if token in self._ending) + 1 :]
            finish = "stop"
        elif start + len(ids) == self._limit:
            finish = "length"
        elif result.finished:
            finish = self._ending_of(result, ids)
        elif not ids:
            return None
        self._cursor = end = start + len(ids)

        step = Step(ids, finish)
        if self._logprobs is not None:
            entries = (output.logprobs or [])[start:end]
            if len(entries) < len(ids):
                raise EngineError("TensorRT-LLM returned fewer log-probabilities than tokens.")
            step.logprobs = [_scored(*pair, self._logprobs) for pair in zip(ids, entries, strict=True)]
        if self._first:
            self._first = False
            prompt, alternatives = self._request.prompt_ids, self._request.sampling.prompt_logprobs
            step.cached_tokens = min(getattr(result, "cached_tokens", 0) or 0, len(prompt))
            if alternatives is not None:
                step.prompt_logprobs = _score_prompt(prompt, output.prompt_logprobs or [], alternatives)
        return step

    def _ending_of(self, result: Any, ids: list[int]) -> FinishReason:
        """Why the engine ended short of the limit with no ending id. Restores one that it left out."""
        output = result.outputs[0]
        if output.finish_reason == "length":
            return "length"
        if output.finish_reason != "stop":
            reason = getattr(result, "error", None) or output.finish_reason
            raise EngineError(f"TensorRT-LLM ended the request early: {reason}")
        token = self._end_id if output.stop_reason is None else output.stop_reason
        has_logprob = self._logprobs is None or len(output.logprobs or ()) > len(output.token_ids)
        if token in self._ending and has_logprob:
            ids.append(token)
        return "stop"


def _scored(token: int, entry: Mapping[int, Any], alternatives: int) -> TokenLogprobs:
    own = entry.get(token)
    logprob = NOT_IN_TOP if own is None else own.logprob
    if not alternatives:
        return TokenLogprobs(logprob)
    # A token that a constraint or a bias ruled out can be listed at minus infinity, which JSON cannot carry.
    top = [(other, score.logprob) for other, score in entry.items() if score.logprob > NOT_IN_TOP]
    top.sort(key=lambda pair: -pair[1])
    return TokenLogprobs(logprob, tuple(top[:alternatives]))


def _score_prompt(
    prompt: Sequence[int], entries: Sequence[Mapping[int, Any]], alternatives: int
) -> list[TokenLogprobs]:
    """Entry i scores token i + 1. Callers add these up, so a gap fails the request and gets no marker."""
    pairs = list(zip(prompt[1:], entries, strict=False))  # the last entry is about the first output token
    if len(pairs) < len(prompt) - 1 or any(token not in entry for token, entry in pairs):
        raise EngineError("TensorRT-LLM did not score every token of the prompt.")
    return [_scored(token, entry, alternatives) for token, entry in pairs]
