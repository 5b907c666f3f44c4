"""The checks of `engine.checks`, as one suite that every engine's tests subclass.

    class TestConformance(EngineConformance):
        without_effect = ALL_FEATURES  # only for an engine whose tokens are scripted or made up

        @pytest.fixture(scope="class")
        @classmethod
        def loaded_engine(cls):
            return load_engine(config, hf_tokenizer())

The engine uses SmolLM2's tokenizer. One engine and one event loop serve the whole class. The last check
closes the engine, so an engine's own tests belong in another class.

Give the engine a small `max_batch_size`, and a pace at which 8,192 tokens take longer than `patience`:
that is what lets the abort checks fail. `pytest -rs` shows why a check was skipped.
"""

from typing import get_args

import pytest
import pytest_asyncio

from engine.checks import CHECKS, DISRUPTIVE_CHECKS, Probe, run_check
from engine.checks.replies import collect
from engine.protocol import Feature, Request, Sampling
from tests.support.models import hf_tokenizer

__all__ = ["ALL_FEATURES", "EOS", "EngineConformance", "collect", "endless_request", "probe_for", "request"]

ALL_FEATURES = frozenset(get_args(Feature))
PROMPT = "Once upon a time, in a small village, there lived"
EOS = 2  # SmolLM2's <|im_end|>


def request(max_tokens=4, *, prompt=PROMPT, constraint=None, **sampling):
    """A greedy request, unless told otherwise, that suits both kinds of engine."""
    sampling = Sampling(max_tokens, **{"temperature": 0.0, "eos_token_ids": (EOS,), **sampling})
    return Request(hf_tokenizer().encode(prompt), sampling, constraint, prompt_text=prompt)


def endless_request(engine):
    """A request that fills the context, as far as the engine can be made to."""
    room = engine.description.context_length - len(request().prompt_ids)
    return request(room, ignore_eos="ignore_eos" in engine.description.features)


def probe_for(engine, **options):
    """A probe for an engine that has SmolLM2's tokenizer and computes in float32."""
    tokenizer = hf_tokenizer()
    defaults = {"tolerance": 1e-3, "timeout": 120.0, "patience": 20.0}
    return Probe(engine, tokenizer.encode, tokenizer.decode, (EOS,), **defaults | options)


@pytest.mark.asyncio(loop_scope="class")
class EngineConformance:
    without_effect = frozenset()  # claimed features that are accepted but do not change this engine's output
    tolerance = 1e-3  # for a logprob in float32; an engine that computes in bfloat16 needs 1.0
    patience = 20.0  # seconds to wait for aborted work to stop

    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @staticmethod
    async def engine(loaded_engine):
        yield loaded_engine
        await loaded_engine.close()

    def backend_is_busy(self):
        """Override this to look behind the engine, so that aborts must reach what stands there."""
        return False

    @pytest.mark.parametrize("check", [*CHECKS, *DISRUPTIVE_CHECKS], ids=lambda check: check.name)
    async def test_check(self, engine, check):
        excused = set(self.without_effect)
        if excused == ALL_FEATURES:
            excused |= {"temperature", "adapters"}
        probe = probe_for(
            engine,
            tolerance=self.tolerance,
            patience=self.patience,
            excused=dict.fromkeys(excused, "This engine's tokens are made up, and do not show the effect."),
            backend_is_busy=self.backend_is_busy,
        )
        outcome = await run_check(check, probe)
        if outcome.status == "skipped":
            pytest.skip(outcome.detail)
        assert outcome.status == "passed", outcome.detail
