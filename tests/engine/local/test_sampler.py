"""The sampler against transformers' own processors, and at the ends of every range."""

import itertools
import warnings

import numpy as np
import pytest

from engine.errors import EngineError
from tests.engine.local.tiny import request

LOGITS = np.array([2.0, -1.0, 1.5, 0.5, 1.0, -3.0, 0.0, 1.8], dtype=np.float32)


def sampler(ids=(0, 1), **sampling):
    from engine.local.sampler import Sampler

    return Sampler(request(list(ids), **sampling))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 100},
        {"top_p": 0.7},
        {"min_p": 0.3},
        {"temperature": 1.7, "top_k": 5, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_of_transformers(options):
    import torch
    import transformers as hf

    options = {"temperature": 1.0} | options
    warpers = {
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
    }
    scores = torch.tensor(LOGITS)[None]
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    expected = scores[0].softmax(-1).numpy()
    drawing = sampler(seed=1, **options)
    shares = np.bincount([drawing.sample(LOGITS) for _ in range(2000)], minlength=len(LOGITS)) / 2000
    assert ((shares > 0) == (expected > 0))[expected != expected.clip(1e-9, 0.01)].all()
    assert shares == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 0.6}, [0, 7, 2, 0, 0]),  # once, however often, and not for the prompt
        ({"frequency_penalty": 0.6}, [0, 7, 2, 0, 7]),
        ({"repetition_penalty": 1.6}, [7, 2, 0, 0, 0]),  # the prompt holds 0
        ({"repetition_penalty": 0.01, "logit_bias": {0: -9, 2: -9, 3: -9, 4: -9, 6: -9, 7: -9}}, [1] * 5),
        ({"logit_bias": {5: 5.1}}, [5] * 5),
        ({"min_tokens": 2, "eos_token_ids": (0,), "stop_token_ids": (7,)}, [2, 2, 0, 0, 0]),
    ],
    ids=str,
)
def test_greedy_choices_under_penalties(options, expected):
    greedy = sampler(**options)
    assert [greedy.sample(LOGITS) for _ in expected] == expected


def test_the_grammar_wins_over_min_tokens_and_bias():
    only_the_end = np.arange(len(LOGITS)) == 5
    forced = sampler(temperature=1.0, min_tokens=9, eos_token_ids=(5,), logit_bias={5: -1e300, 0: 1e300})
    assert forced.sample(LOGITS, only_the_end) == 5
    assert forced.sample(LOGITS, only_the_end | (np.arange(len(LOGITS)) == 1)) == 1
    with pytest.raises(EngineError, match="allows no token"):
        forced.sample(LOGITS, np.zeros(len(LOGITS), dtype=bool))


def test_extreme_values_give_an_allowed_token_and_no_nan():
    extremes = {
        "temperature": (5e-324, 1e-30, 1e308),
        "repetition_penalty": (5e-324, 1e308),
        "frequency_penalty": (-1e308, 1e308),
        "logit_bias": ({}, {0: 1e308, 2: -np.inf, 3: np.inf}),
        "top_p": (5e-324, 1 - 1e-16, 1.0),
        "top_k": (0, 7),
    }
    allowed = np.arange(len(LOGITS)) % 2 == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # numpy warns as it makes a NaN
        for values in itertools.product(*extremes.values()):
            drawing = sampler(seed=0, **dict(zip(extremes, values, strict=True)))
            assert all(allowed[drawing.sample(LOGITS * 1e37, allowed)] for _ in range(3)), values
    assert sampler(temperature=5e-324).sample(LOGITS) == 0


def test_rounding_in_the_logits_does_not_move_a_seeded_sample():
    logits, noise = np.random.default_rng(0).normal(size=(2, 20_000)).astype(np.float32)
    one, other = sampler(temperature=1.0, seed=7), sampler(temperature=1.0, seed=7)
    assert [one.sample(logits) for _ in range(30)] == [other.sample(logits + noise * 1e-3) for _ in range(30)]


def test_a_logprob_is_always_finite():
    import torch

    from engine.local.sampler import score

    [entry] = score(torch.tensor([[0.0, -torch.inf]]), [1], 5)
    assert (entry.logprob, entry.top) == (-9999.0, ((0, 0.0), (1, -9999.0)))
