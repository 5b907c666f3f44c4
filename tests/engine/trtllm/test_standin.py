"""The stand-in has the real library's names and traps. The adapter's tests rest on that."""

import asyncio
import dataclasses
import inspect
import json
import time
from importlib import import_module

import pytest

from tests.support.trtllm_standin.rig import EOS, PROMPT, VOCAB, until, write_adapter

old = pytest.mark.parametrize("profile", ["1.2"])


@pytest.fixture
def build(library, model):
    engines = []

    def build(**options):
        engines.append(library.LLM(model, **options))
        return engines[-1]

    yield build
    for llm in engines:
        llm._worker.unstuck.set()
        llm.shutdown()


@pytest.fixture
def submit(library):
    def submit(llm, prompt=PROMPT, lora=None, **fields):
        params = library.SamplingParams(**{"end_id": EOS, "detokenize": False, **fields})
        return llm.generate_async(prompt, params, lora_request=lora, streaming=True)

    return submit


async def output(result):
    return (await result).outputs[0]


def defaults_of(thing):
    if dataclasses.is_dataclass(thing):
        made = {f.name: f.default_factory for f in dataclasses.fields(thing) if callable(f.default_factory)}
        return defaults_of(thing.__init__) | {name: make() for name, make in made.items()}
    if hasattr(thing, "model_fields"):
        return {name: field.default for name, field in thing.model_fields.items()}
    parameters = list(inspect.signature(thing).parameters.values())[1:]
    return {p.name: "required" if p.default is p.empty else p.default for p in parameters}


def test_it_matches_the_recorded_signatures(shared, profile, library, build, submit):
    profiles = json.loads((shared / "tensorrt-llm/signatures.json").read_text())["profiles"]
    spec = profiles[profile]

    def expected(name):
        return {key: value.get("default", "required") for key, value in spec[name]["params"].items()}

    llm = build()
    assert list(defaults_of(library.LLM.__init__))[:-1] == spec["LLM.__init__"]["positional"]
    assert {"model": "required", **defaults_of(type(llm.args))} == expected("LLM.__init__")
    assert defaults_of(library.LLM.__init__).items() - expected("LLM.__init__").items() == {
        ("kwargs", "required")
    }
    assert list(defaults_of(library.LLM.generate_async).items()) == list(
        expected("LLM.generate_async").items()
    )
    public = {name for name in dir(llm) if not name.startswith("_")} | {"_check_health"}
    assert public == {"generate_async", *spec["LLM"]["attributes"], *spec["LLM"]["methods"]}

    result = submit(llm)
    assert {name for name in vars(result) if not name.startswith("_")} == set(
        spec["RequestOutput"]["attributes"]
    )
    assert all(callable(getattr(result, name)) for name in spec["RequestOutput"]["methods"])

    for name, entry in (spec | spec["exceptions"]).items():
        if "import" not in entry or name == "near":
            continue
        (cls,) = {getattr(import_module(path), name.split(".")[0]) for path in entry["import"]}
        if "kind" in entry:
            assert list(defaults_of(cls).items()) == list(expected(name).items()), name
            assert all(hasattr(cls, attribute) for attribute in entry.get("attributes", ())), name
            assert ("slots" in entry["kind"]) == dataclasses.is_dataclass(cls), name
            if dataclasses.is_dataclass(cls):
                assert all(f.kw_only for f in dataclasses.fields(cls)) == ("keyword-only" in entry["kind"]), (
                    name
                )
    (other,) = set(profiles) - {profile}
    with pytest.raises(ImportError):
        import_module(profiles[other]["LoraConfig"]["import"][0])
    assert hasattr(library.executor, "EngineDeadError") == ("EngineDeadError" in spec["exceptions"])


def test_early_errors(library, build, submit):
    for options in ({"nonsense": 1}, {"kv_cache_config": {"nonsense": 1}}, {"speculative_config": {}}):
        with pytest.raises(ValueError):
            build(**options)
    with pytest.raises(ValueError):
        build(guided_decoding_backend="xgrammar", skip_tokenizer_init=True)
    with pytest.raises(TypeError):
        library.SamplingParams(logit_bias={})
    with pytest.raises(AttributeError):
        library.SamplingParams().logit_bias = {}
    for fields in ({"top_k": -1}, {"temperature": -1}, {"n": 2}):
        with pytest.raises(ValueError):
            library.SamplingParams(**fields)
    llm = build(max_num_tokens=2)
    with pytest.raises(library.llmapi.RequestError):
        submit(llm)
    llm.shutdown()
    with pytest.raises(RuntimeError, match="shutting down"):
        submit(llm, [1])


async def test_late_errors(library, build, submit):
    llm = build(max_seq_len=50)
    for fields in ({"top_p": 0}, {"prompt": [VOCAB]}, {"prompt": [1] * 50}, {"stop": "a"}, {"max_tokens": 0}):
        result = submit(llm, **fields)
        with pytest.raises(library.llmapi.RequestError):
            await result


async def test_it_defaults_to_32_greedy_tokens_and_clamps_in_silence(build, submit):
    llm = build(max_seq_len=50)
    first, longer = await output(submit(llm)), await output(submit(llm, max_tokens=999))
    assert (first.length, longer.length, first.text) == (32, 47, "")
    assert longer.token_ids[:32] == first.token_ids


async def test_a_result_needs_the_loop_that_submitted_it(build, submit):
    result = await asyncio.to_thread(submit, build())
    with pytest.raises(AssertionError):
        await result


async def test_one_object_changes_only_when_read_and_a_backlog_never_suspends(build, submit):
    llm = build()
    result = submit(llm, max_tokens=8)
    await until(lambda: llm._worker.live == 0)
    assert result.outputs[0].token_ids == []
    turned = []
    asyncio.get_running_loop().call_soon(turned.append, True)
    sizes = [len(each.outputs[0].token_ids_diff) async for each in result if each is result]
    assert (sizes, turned) == ([1, 1, 3, 0, 1, 1, 1], [])


async def test_an_untouched_sequence_repeats_its_diff(build, submit):
    result = submit(build(), n=2, temperature=1.0)
    diffs = [(await anext(result)).outputs[0].token_ids_diff for _ in range(2)]
    assert diffs[0] == diffs[1] != []


async def test_stop_ids(profile, build, submit):
    llm = build()
    plain = (await output(submit(llm, max_tokens=5))).token_ids
    cut = await output(submit(llm, stop_token_ids=[plain[2]], logprobs=1))
    assert (cut.token_ids, len(cut.logprobs)) == (plain[:2], 3 if profile == "1.2" else 2)
    last = await output(submit(llm, stop_token_ids=[plain[2]], max_tokens=3))
    assert (last.token_ids, last.finish_reason) == (plain[:3], "length")
    ignoring = await output(submit(llm, stop_token_ids=[plain[2]], ignore_eos=True))
    assert ignoring.length == (2 if profile == "1.2" else 32)


async def test_what_the_old_sampler_ignores(profile, build, submit):
    llm = build()

    async def tokens(**fields):
        return (await output(submit(llm, **fields))).token_ids

    greedy = await tokens()
    honoured = [
        await tokens(temperature=1.0, seed=1) == await tokens(temperature=1.0, seed=1),
        await tokens(temperature=1.0, min_p=1.0) == greedy,
        await tokens(presence_penalty=-2.0) != greedy,
        len(await tokens(prompt=[9] * 127, min_tokens=5)) > 2,
        (await output(submit(llm, logprobs=0))).logprobs != [],
    ]
    assert honoured == [profile != "1.2"] * 5


async def test_abort(build, submit):
    llm = build(max_batch_size=1, max_seq_len=10**6)
    running, queued = (submit(llm, max_tokens=None, ignore_eos=True) for _ in range(2))
    await anext(running)
    queued.abort()
    running.abort()
    assert (await output(running)).finish_reason == "cancelled"
    await until(lambda: llm._worker.live == 0)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(anext(queued), 0.01)


async def test_a_guide_or_an_adapter_is_ignored_without_its_option(library, build, submit, tmp_path):
    llm = build()
    guide = library.llmapi.GuidedDecodingParams(regex="a")
    lora = library.llmapi.LoRARequest("a", 1, write_adapter(tmp_path / "a"))
    bent = await output(submit(llm, guided_decoding=guide, lora=lora))
    assert bent.token_ids == (await output(submit(llm))).token_ids


async def test_adapters_are_cached_by_id(library, build, submit, tmp_path):
    llm = build(lora_config={"lora_target_modules": ["attn_q"]})
    a, b = write_adapter(tmp_path / "a"), write_adapter(tmp_path / "b", fill=2)
    requests = [library.llmapi.LoRARequest("x", *each) for each in ((1, a), (1, b), (2, b))]
    first, same_id, other_id = [(await output(submit(llm, lora=each))).token_ids for each in requests]
    assert first == same_id != other_id


@old
async def test_an_unloadable_adapter_kills_the_worker_in_silence(library, build, submit, tmp_path):
    llm = build(lora_config={"lora_target_modules": ["attn_q"]})
    result = submit(llm, lora=library.llmapi.LoRARequest("a", 1, str(tmp_path)))
    await until(lambda: llm._worker.dead)
    assert llm._check_health()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(anext(result), 0.01)


async def test_a_bias_of_the_wrong_width_fails_everybody(library, build, submit):
    llm = build(max_seq_len=10**6)
    for result in (submit(llm, max_tokens=None, ignore_eos=True), submit(llm, embedding_bias=[0.0])):
        with pytest.raises(library.llmapi.RequestError):
            await result


async def test_statistics_block_and_are_read_once(build, submit):
    silent, llm = build(), build(enable_iter_perf_stats=True)
    await submit(silent), await submit(llm)
    began = time.monotonic()
    entries = llm.get_stats_async(0.01)
    assert time.monotonic() - began >= 0.01
    assert [entry async for entry in entries]
    assert llm.get_stats(0.001) == silent.get_stats(0.001) == []
