"""What passes and what fails, by logprobs, by tokens and by text."""

import math
from dataclasses import replace

import pytest

from openai_frontend.models.text import Tokenizer
from openai_frontend.verify.answers import GreedyAnswer
from openai_frontend.verify.compare import Judge, Tolerance
from tests.support.models import hf_tokenizer

EXPECTED = GreedyAnswer(
    "p", "", [10, 11, 12], [{10: -1.0, 20: -1.2}, {11: -1.0, 21: -3.0}, {12: -1.0}], [-5.0] * 6
)


@pytest.fixture(scope="module")
def judge():
    return Judge(Tokenizer(hf_tokenizer(), 0), Tolerance(largest=1.0, mean=0.2, tie=0.5))


@pytest.mark.parametrize(
    ("prompt_logprobs", "passed", "largest"),
    [
        ([-5.0] * 6, True, 0.0),
        ([-5.75] + [-5.0] * 5, True, 0.75),
        ([-6.5] + [-5.0] * 5, False, 1.5),
        ([-5.5] * 6, False, 0.5),  # by the mean
        ([-5.0] * 5 + [math.nan], False, 9999),
        ([-5.0] * 5, False, 9999),
    ],
)
def test_logprobs_must_be_close(judge, prompt_logprobs, passed, largest):
    verdict = judge.compare(replace(EXPECTED, prompt_logprobs=prompt_logprobs), EXPECTED)
    assert (verdict.passed, verdict.largest_logprob_difference) == (passed, largest)
    assert (verdict.compared_by, verdict.agreeing, verdict.first_divergence) == ("logprobs", 3, None)


def test_an_alternative_counts_too(judge):
    got = replace(EXPECTED, logprobs=[{10: -1.0, 20: -2.7}, *EXPECTED.logprobs[1:]])
    assert not judge.compare(got, EXPECTED).passed


@pytest.mark.parametrize(
    ("ids", "followed", "passed", "counts", "position"),
    [
        ([20, 11, 12], True, True, (3, 2, 1), 0),
        ([20, 21, 12], True, False, (3, 1, 1), 1),  # a near tie hides no later fault
        ([20, 21, 12], False, True, (1, 0, 1), 0),  # after it, these are answers to different texts
        ([10, 21, 12], False, False, (2, 1, 0), 1),
        ([10, 11, 99], False, False, (3, 2, 0), 2),
        ([10], False, False, (2, 1, 0), 1),
    ],
)
def test_only_a_near_tie_may_differ(judge, ids, followed, passed, counts, position):
    verdict = judge.compare(GreedyAnswer("p", "", ids), EXPECTED, followed=followed)
    assert (verdict.passed, verdict.compared_by, verdict.first_divergence.position) == (
        passed,
        "tokens",
        position,
    )
    assert (verdict.tokens, verdict.agreeing, verdict.near_ties) == counts


@pytest.mark.parametrize(
    ("text", "passed", "near_ties"),
    [
        (" over the sea", True, 0),
        ("over the sea<|im_end|>", True, 0),
        (" over there and back", True, 1),
        (" over the sea at last", True, 1),  # the end of turn was a near tie
        (" over the lake", False, 0),  # a rival, but a distant one
        (" over the sea now", False, 0),
        (" over the", False, 0),
        ("", False, 0),
    ],
)
def test_text_is_matched_against_the_expected_tokens(judge, text, passed, near_ties):
    over, the, sea, there, lake, at = hf_tokenizer().encode(" over the sea there lake at")
    scores = [{over: -0.1}, {the: -1.0, there: -1.1}, {sea: -0.1, lake: -4.0}, {2: -1.0, at: -1.1}]
    verdict = judge.compare(GreedyAnswer("p", text), GreedyAnswer("p", "", [over, the, sea, 2], scores))
    assert (verdict.passed, verdict.near_ties, verdict.compared_by) == (passed, near_ties, "text")


@pytest.mark.parametrize(
    ("text", "passed"), [(" 鬱 Paris, of course", True), (" 鬱 Par", False), (" 鬼", False)]
)
def test_expected_text_alone_must_begin_the_output(judge, text, passed):
    got = GreedyAnswer("p", text, hf_tokenizer().encode(text))
    assert judge.compare(got, GreedyAnswer("p", "鬱 Paris")).passed == passed
