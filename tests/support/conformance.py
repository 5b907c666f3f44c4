"""The promises of `engine.protocol`, as one suite that every engine's tests subclass.

    class TestConformance(EngineConformance):
        without_effect = ALL_FEATURES  # only for an engine whose tokens are scripted or made up

        @pytest.fixture(scope="class")
        @classmethod
        def loaded_engine(cls):
            return load_engine(config, hf_tokenizer())

The engine uses SmolLM2's tokenizer. One engine and one event loop serve the whole class. The suite closes
the engine, and its last test does so early, so an engine's own tests belong in another class.

Give the engine a small `max_batch_size`, and a pace at which filling its context takes longer than
`patience`: that is what lets the abort tests fail. Tests branch on the description and never skip.
"""

import asyncio
import json
import math
import pickle
import re
from contextlib import ExitStack
from typing import get_args

import pytest
import pytest_asyncio

from engine.errors import EngineError, EngineUnavailable
from engine.protocol import Constraint, Feature, Request, Sampling, Step
from tests.support.models import hf_tokenizer

ALL_FEATURES = frozenset(get_args(Feature))
PROMPT = "Once upon a time, in a small village, there lived"
EOS = 2  # SmolLM2's <|im_end|>
RARE = 31415  # an ordinary token that does not follow the prompt

OPTIONS = {
    "top_p": 0.9,
    "top_k": 20,
    "min_p": 0.05,
    "seed": 2**63 - 1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.1,
    "min_tokens": 2,
    "logit_bias": {RARE: -5.0},
    "logprobs": 1,
    "prompt_logprobs": 1,
    "stop_token_ids": (RARE,),
    "ignore_eos": True,
}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
TAG = {"type": "tag", "begin": "<a>", "content": {"type": "regex", "pattern": "[0-9]{2}"}, "end": "</a>"}
# Each kind of constraint: a source, and a regex for all that it allows.
CONSTRAINTS = {
    "regex": ("[0-9]{3}-(red|blue)", "[0-9]{3}-(red|blue)"),
    "grammar": ('root ::= digit "+" digit\ndigit ::= [0-9]', r"[0-9]\+[0-9]"),
    "json_schema": (json.dumps(SCHEMA), r'\s*\{\s*"ok"\s*:\s*(true|false)\s*\}\s*'),
    "structural_tag": (json.dumps({"type": "structural_tag", "format": TAG}), "<a>[0-9]{2}</a>"),
}


def request(max_tokens=4, *, prompt=PROMPT, constraint=None, **sampling):
    """A greedy request, unless told otherwise, that suits both kinds of engine."""
    sampling = Sampling(max_tokens, **{"temperature": 0.0, "eos_token_ids": (EOS,), **sampling})
    return Request(hf_tokenizer().encode(prompt), sampling, constraint, prompt_text=prompt)


def endless_request(engine):
    """A request that fills the context, as far as the engine can be made to."""
    room = engine.description.context_length - len(request().prompt_ids)
    return request(room, ignore_eos="ignore_eos" in engine.description.features)


async def collect(stream):
    """A whole stream as one step, checking on the way what holds for every step."""
    with stream:
        steps = [step async for step in stream]
    assert steps and steps[-1].finish in ("stop", "length"), steps
    assert not any(step.finish for step in steps[:-1]), steps
    assert not any(step.prompt_logprobs or step.cached_tokens for step in steps[1:]), steps
    assert pickle.loads(pickle.dumps(steps)) == steps
    return Step(
        token_ids=[token for step in steps for token in step.token_ids],
        finish=steps[-1].finish,
        logprobs=[entry for step in steps for entry in step.logprobs or ()] or None,
        prompt_logprobs=steps[0].prompt_logprobs,
        cached_tokens=steps[0].cached_tokens,
        text="".join(step.text for step in steps),
    )


def check_output(description, asked, whole):
    """What holds for every finished request, whatever the model."""
    sampling, ids = asked.sampling, whole.token_ids
    assert 0 <= whole.cached_tokens <= len(asked.prompt_ids), whole
    if description.text_level:
        assert not ids, whole
        return
    assert not whole.text and 1 <= len(ids) <= sampling.max_tokens, whole
    assert all(type(token) is int and 0 <= token < description.vocab_size for token in ids), whole
    if whole.finish == "length":
        assert len(ids) == sampling.max_tokens, whole
    check_logprobs(whole.logprobs, ids, sampling.logprobs)
    check_logprobs(whole.prompt_logprobs, asked.prompt_ids[1:], sampling.prompt_logprobs)


def check_logprobs(entries, ids, alternatives):
    if alternatives is None:
        assert not entries, entries
        return
    assert len(entries or ()) == len(ids), (entries, ids)
    for entry in entries or ():
        values = [value for _, value in entry.top]
        assert len(dict(entry.top)) == len(entry.top) == alternatives, entry
        assert values == sorted(values, reverse=True), entry
        assert all(isinstance(v, float) and -math.inf < v <= 1e-4 for v in [entry.logprob, *values]), entry


@pytest.mark.asyncio(loop_scope="class")
class EngineConformance:
    without_effect = frozenset()  # claimed features that are accepted but do not change this engine's output
    real_model = True  # logprobs come from a language model; implied false by `without_effect`
    patience = 20.0  # seconds to wait for a report to change

    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @staticmethod
    async def engine(loaded_engine):
        yield loaded_engine
        await loaded_engine.close()

    def honours(self, engine, *features):
        return set(features) <= engine.description.features - self.without_effect

    async def run(self, engine, *args, **options):
        asked = request(*args, **options)
        whole = await collect(engine.generate(asked))
        check_output(engine.description, asked, whole)
        assert asked == request(*args, **options), "the engine modified the request"
        return whole

    async def output(self, engine, *args, **options):
        whole = await self.run(engine, *args, **options)
        return whole.token_ids or whole.text

    async def until(self, condition, engine):
        deadline = asyncio.get_running_loop().time() + self.patience
        while not condition():
            assert asyncio.get_running_loop().time() < deadline, f"still waiting, with {engine.report()}"
            await asyncio.sleep(0.005)

    async def until_idle(self, engine):
        await self.until(lambda: engine.report().running == engine.report().waiting == 0, engine)
        assert engine.report().alive

    async def test_description_and_report_are_plain_data(self, engine):
        description, report = engine.description, engine.report()
        assert description.features <= ALL_FEATURES
        assert description.context_length >= 64 and description.max_batch_size >= 1
        assert description.vocab_size >= len(hf_tokenizer())
        assert report.alive and report.kv_used_tokens >= 0 and report.kv_capacity_tokens >= 0
        for value in (description, report, request(constraint=Constraint("regex", "a"), **OPTIONS)):
            assert pickle.loads(pickle.dumps(value)) == value

    @pytest.mark.parametrize("max_tokens", [1, 5])
    async def test_max_tokens_ends_the_output(self, engine, max_tokens):
        whole = await self.run(engine, max_tokens)
        if engine.description.text_level:
            assert whole.text
        elif whole.finish == "stop":
            assert whole.token_ids.index(EOS) == len(whole.token_ids) - 1, whole
        else:
            assert EOS not in whole.token_ids, whole

    async def test_a_prompt_of_one_token(self, engine):
        scored = {"prompt_logprobs": 0} if "prompt_logprobs" in engine.description.features else {}
        await self.run(engine, 2, prompt="The", **scored)

    async def test_every_claimed_option_is_accepted_at_once(self, engine):
        claimed = {name: value for name, value in OPTIONS.items() if name in engine.description.features}
        await self.run(engine, 3, temperature=0.7, **claimed)

    @pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
    async def test_logprobs_have_the_shape_asked_for(self, engine, field):
        claimed = field in engine.description.features
        for alternatives in (0, 3, engine.description.max_logprobs) if claimed else (None,):
            await self.run(engine, 2, **{field: alternatives})  # the second prompt may be cached

    async def test_logprobs_come_from_the_raw_logits(self, engine):
        if not (self.real_model and not self.without_effect and self.honours(engine, "logprobs")):
            return
        greedy = await self.run(engine, 2, logprobs=2)
        for token, entry in zip(greedy.token_ids, greedy.logprobs, strict=True):
            assert dict(entry.top)[token] == pytest.approx(entry.logprob, abs=1e-3), greedy
            assert entry.logprob == pytest.approx(entry.top[0][1], abs=1e-3), greedy
        bias = {"logit_bias": {RARE: 100.0}} if self.honours(engine, "logit_bias") else {}
        bent = await self.run(engine, 1, logprobs=2, temperature=2.0, **bias)
        assert bent.logprobs[0].top[0][1] == pytest.approx(greedy.logprobs[0].logprob, abs=0.3), bent
        if self.honours(engine, "prompt_logprobs"):
            longer = Request(request().prompt_ids + greedy.token_ids, Sampling(1, prompt_logprobs=0))
            scores = (await collect(engine.generate(longer))).prompt_logprobs[-len(greedy.token_ids) :]
            expected = pytest.approx([entry.logprob for entry in greedy.logprobs], abs=0.3)
            assert [entry.logprob for entry in scores] == expected, (scores, greedy)

    @pytest.mark.parametrize(
        ("name", "value"), [("top_k", 1), ("top_p", 0.0), ("top_p", 1e-6), ("min_p", 1.0)]
    )
    async def test_the_narrowest_filter_is_greedy(self, engine, name, value):
        if self.honours(engine, name):
            asked = {"prompt": "1, 2, 3, 4, 5, 6, 7,"}  # no near ties, which rounding could flip
            narrowed = await self.output(engine, temperature=2.0, **asked, **{name: value})
            assert narrowed == await self.output(engine, **asked)

    async def test_a_seed_decides_the_sample(self, engine):
        if self.honours(engine, "seed"):
            await self.run(engine, 1)  # so that all three find the same prefix cached
            first, again, other = [await self.output(engine, temperature=2.0, seed=n) for n in (0, 0, 1)]
            assert first == again != other, (first, again, other)

    @pytest.mark.parametrize(
        ("name", "low", "high"),
        [("presence_penalty", -2.0, 2.0), ("frequency_penalty", -2.0, 2.0), ("repetition_penalty", 0.5, 2.0)],
    )
    async def test_a_penalty_changes_the_output(self, engine, name, low, high):
        if self.honours(engine, name):
            prompt = "He said no, no, no, and she said no,"
            outputs = [self.output(engine, 10, prompt=prompt, **{name: value}) for value in (low, high)]
            rewarded, penalized = await asyncio.gather(*outputs)
            assert rewarded != penalized, rewarded

    async def test_logit_bias_forces_and_bans(self, engine):
        if self.honours(engine, "logit_bias") and not engine.description.text_level:
            assert await self.output(engine, 2, logit_bias={RARE: 100.0}) == [RARE, RARE]
            (favourite,) = await self.output(engine, 1)
            assert await self.output(engine, 1, logit_bias={favourite: -100.0}) != [favourite]

    async def test_an_ending_id_is_the_last_id(self, engine):
        if engine.description.text_level or not self.honours(engine, "stop_token_ids"):
            return
        plain = await self.output(engine)
        ending = plain[2]
        expected = plain[: plain.index(ending) + 1]
        cases = [{"stop_token_ids": (ending,)}, {"eos_token_ids": (EOS, ending)}]
        if self.honours(engine, "ignore_eos"):
            cases.append({"stop_token_ids": (ending,), "ignore_eos": True})
            assert await self.output(engine, eos_token_ids=(ending,), ignore_eos=True) == plain
        for case in cases:
            whole = await self.run(engine, **case)
            assert (whole.token_ids, whole.finish) == (expected, "stop"), (case, whole)
        at_the_limit = await self.run(engine, len(expected), stop_token_ids=(ending,))
        assert at_the_limit.finish == "stop", at_the_limit

    async def test_min_tokens_holds_back_the_end(self, engine):
        if self.honours(engine, "min_tokens", "logit_bias") and not engine.description.text_level:
            whole = await self.run(engine, 6, min_tokens=3, logit_bias={EOS: 100.0})
            assert (whole.token_ids.index(EOS), whole.finish) == (3, "stop"), whole

    @pytest.mark.parametrize("kind", CONSTRAINTS)
    async def test_a_constraint_is_enforced_to_its_end(self, engine, kind):
        if kind not in engine.description.features:
            return
        source, pattern = CONSTRAINTS[kind]
        enforced = self.honours(engine, kind)
        whole = await self.run(engine, 48 if enforced else 2, constraint=Constraint(kind, source))
        if enforced:
            text = whole.text or hf_tokenizer().decode(whole.token_ids[:-1])
            assert re.fullmatch(pattern, text) and whole.finish == "stop", (text, whole)
            assert engine.description.text_level or whole.token_ids[-1] == EOS, whole

    async def test_a_bad_constraint_fails_alone(self, engine):
        if self.honours(engine, "regex"):
            neighbour = engine.generate(request())
            with pytest.raises(EngineError) as failure:
                await collect(engine.generate(request(constraint=Constraint("regex", "(unclosed"))))
            assert not isinstance(failure.value, EngineUnavailable)
            check_output(engine.description, request(), await collect(neighbour))

    async def test_more_requests_than_one_batch_all_finish(self, engine):
        count = engine.description.max_batch_size + 3
        await asyncio.gather(*(self.run(engine, 1 + n % 3, prompt=f"Chapter {n}. It") for n in range(count)))
        await self.until_idle(engine)

    async def test_a_late_reader_gets_everything_at_once(self, engine):
        asked = request(5, logprobs=1 if "logprobs" in engine.description.features else None)
        with engine.generate(asked) as stream:
            await self.until(lambda: stream.ended, engine)
            whole = stream.take()
            assert whole.finish and (whole.token_ids or whole.text), whole
            assert stream.take() is None
        check_output(engine.description, asked, whole)

    async def test_leaving_a_running_request_aborts_it(self, engine):
        with engine.generate(endless_request(engine)) as stream:
            await self.until(lambda: stream.ended or (stream.backlog and engine.report().running), engine)
        await self.until_idle(engine)
        await self.run(engine, 1)

    async def test_leaving_queued_requests_aborts_them(self, engine):
        engine.generate(endless_request(engine)).close()  # before the engine has had a turn
        with ExitStack() as leave:
            count = engine.description.max_batch_size + 2
            streams = [leave.enter_context(engine.generate(endless_request(engine))) for _ in range(count)]
            await self.until(lambda: any(stream.backlog for stream in streams), engine)
        await self.until_idle(engine)
        await self.run(engine, 1)

    async def test_an_abort_spares_its_neighbour(self, engine):
        with engine.generate(endless_request(engine)) as leaver:
            stayer = engine.generate(request(6))
            await self.until(lambda: leaver.backlog, engine)
        check_output(engine.description, request(6), await collect(stayer))
        await self.until_idle(engine)

    async def test_close_fails_open_and_later_streams(self, engine):
        running = engine.generate(endless_request(engine))
        await self.until(lambda: running.backlog, engine)
        fresh = engine.generate(endless_request(engine))
        unfinished = [stream for stream in (running, fresh) if not stream.ended]
        await engine.close()
        await engine.close()
        for stream in [*unfinished, engine.generate(request())]:
            with pytest.raises(EngineUnavailable):
                await asyncio.wait_for(collect(stream), self.patience)
        report = engine.report()
        assert not report.alive and not report.recovers, report
