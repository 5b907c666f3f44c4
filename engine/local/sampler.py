"""From one request's logits to its next token, and to log-probabilities.

The order is: bias, penalties, the grammar and `min_tokens`, temperature, top-k, top-p, min-p. Scores are
float64 and every option is clamped far inside its range, so that no sum or product can overflow into NaN.
"""

from __future__ import annotations

from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.errors import EngineError
from engine.protocol import Request, Sampling, TokenLogprobs

Scores = NDArray[np.float64]

_HUGE = 1e100
_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
_NOT_A_NUMBER = "The model's output is not a number. If it runs in float16, try --dtype float32."


class Sampler:
    def __init__(self, request: Request) -> None:
        self._sampling = sampling = request.sampling
        self.ending_ids = sampling.ending_ids
        self._greedy = sampling.temperature == 0 or sampling.top_p == 0 or sampling.top_k == 1
        self._random = np.random.default_rng(sampling.seed)
        self._bias_ids = np.array(list(sampling.logit_bias), dtype=np.intp)
        self._bias = np.array(list(sampling.logit_bias.values()), dtype=np.float64).clip(-_HUGE, _HUGE)
        self._seen = set(request.prompt_ids) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._generated = 0

    def sample(self, logits: NDArray[np.float32], allowed: NDArray[np.bool_] | None = None) -> int:
        if not np.isfinite(logits.max()):
            raise EngineError(_NOT_A_NUMBER)
        scores = logits.astype(np.float64)
        scores[self._bias_ids] += self._bias
        self._penalize(scores)
        if allowed is not None:
            scores = np.where(allowed, scores, -np.inf)
        if self._generated < self._sampling.min_tokens:
            self._forbid_ending(scores)
        token = int(scores.argmax())
        if scores[token] == -np.inf:
            raise EngineError("The constraint allows no token that the model can produce.")
        if not self._greedy:
            token = self._draw(scores - scores[token])
        self._seen.add(token)
        self._counts[token] += 1
        self._generated += 1
        return token

    def _penalize(self, scores: Scores) -> None:
        sampling = self._sampling
        if sampling.repetition_penalty != 1:
            penalty = np.clip(sampling.repetition_penalty, 1 / _HUGE, _HUGE)
            ids = np.fromiter(self._seen, np.intp)
            scores[ids] *= np.where(scores[ids] > 0, 1 / penalty, penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            presence, each = np.clip([sampling.presence_penalty, sampling.frequency_penalty], -_HUGE, _HUGE)
            ids = np.fromiter(self._counts, np.intp)
            scores[ids] -= presence + each * np.fromiter(self._counts.values(), np.float64)

    def _forbid_ending(self, scores: Scores) -> None:
        """Rule out the ending ids, unless the grammar leaves nothing else."""
        ids = [token for token in self.ending_ids if 0 <= token < len(scores)]
        before = scores[ids]
        scores[ids] = -np.inf
        if scores.max() == -np.inf:
            scores[ids] = before

    def _draw(self, scores: Scores) -> int:
        """Sample by an exponential race, given scores whose maximum is 0.

        Each id has its own noise, so the rounding that a different batch brings changes the token only in
        a near tie. Walking a cumulative sum would let every id's rounding move the choice.
        """
        with np.errstate(over="ignore", under="ignore"):
            scaled = scores / min(self._sampling.temperature, _HUGE)
            weights = np.exp(scaled.astype(np.float32))
        floor = max(_least_weight(weights, self._sampling), np.finfo(np.float32).tiny)
        kept = weights >= floor
        if 0 < self._sampling.top_k < len(scores):  # by score: a huge temperature makes the weights equal
            kept &= scores >= np.partition(scores, -self._sampling.top_k)[-self._sampling.top_k]
        noise = self._random.standard_exponential(len(scores)) + 1 / _HUGE
        return int((weights * kept / noise).argmax())


def _least_weight(weights: NDArray[np.float32], sampling: Sampling) -> float:
    """The weight below which top-p or min-p drops a token. The likeliest token weighs 1."""
    if sampling.top_p >= 1:
        return sampling.min_p
    if 0 < sampling.top_k < len(weights):
        weights = np.partition(weights, -sampling.top_k)[-sampling.top_k :]
    total = float(weights.sum(dtype=np.float64))
    # Tokens this light cannot add up to the tail that is cut, so they need no sorting.
    ranked = np.sort(weights[weights >= min(1.0, total * (1 - sampling.top_p) / len(weights))])[::-1]
    last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), total * sampling.top_p))
    return max(float(ranked[min(last, len(ranked) - 1)]), sampling.min_p)


def score(logits: Tensor, tokens: list[int], alternatives: int) -> list[TokenLogprobs]:
    """The log-probability of each row's token, and of that row's likeliest ones."""
    logprobs = logits.log_softmax(-1).clamp_(min=_LOWEST_LOGPROB)
    chosen = logprobs.gather(1, torch.tensor(tokens)[:, None])[:, 0]
    if chosen.isnan().any():
        raise EngineError(_NOT_A_NUMBER)
    values, ids = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return [
        TokenLogprobs(logprob, tuple(zip(top_ids, top_values, strict=True)))
        for logprob, top_ids, top_values in zip(chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
    ]
