"""Each backend's habits end in the same promises: whole text, no echo, a true finish reason."""

import json
from dataclasses import replace

import pytest

from engine.errors import EngineError, EngineUnavailable, RequestRejected
from engine.protocol import Constraint
from tests.support.conformance import EOS, collect, request
from tests.support.models import hf_tokenizer

KINDS = ["tokens", "ensemble", "bls", "llmapi", "vllm"]
NO_COUNT = ("return_num_output_tokens", "num_output_tokens")
NO_REASON = ("return_finish_reason", "finish_reason")


async def say(engine, *args, **options):
    whole = await collect(engine.generate(request(*args, **options)))
    ids = whole.token_ids[:-1] if whole.finish == "stop" else whole.token_ids
    return whole.text or hf_tokenizer().decode(ids), whole.finish


@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize(
    ("kind", "without"),
    [*((kind, ()) for kind in KINDS), ("ensemble", NO_COUNT), ("bls", NO_COUNT), ("vllm", NO_REASON)],
)
async def test_the_output_is_the_answer_alone_with_its_true_reason(pair, kind, without, decoupled):
    standin, engine = pair(kind, decoupled=decoupled, without=without)
    standin.script = " one two three"
    assert engine.description.text_level == (kind != "tokens")
    assert await say(engine, 9) == (" one two three", "stop")
    assert await say(engine, 4) == (" one two three", "stop")  # the end of turn is the last token allowed
    assert await say(engine, 3) == (" one two three", "length")
    assert await say(engine, 2) == (" one two", "length")
    standin.script = ""
    assert await say(engine, 1) == ("", "stop")


@pytest.mark.parametrize("kind", ["tokens", "bls", "llmapi", "vllm"])
async def test_characters_that_span_tokens_arrive_whole(pair, kind):
    standin, engine = pair(kind)
    standin.script = "a 🦜 鬱 b"
    assert await say(engine, 20) == (standin.script, "stop")
    assert await say(engine, 2) == (hf_tokenizer().decode(hf_tokenizer().encode("a 🦜")[:2]), "length")


@pytest.mark.parametrize("kind", ["tokens", "ensemble", "bls", "vllm"])
async def test_markers_are_kept_and_a_second_end_of_turn_is_not(pair, kind):
    standin, engine = pair(kind, skip_special_tokens="false")
    standin.script = "<|im_start|>a<|endoftext|>b"
    assert await say(engine, 9, eos_token_ids=(EOS, 0)) == ("<|im_start|>a", "stop")


@pytest.mark.parametrize(
    ("kind", "warning"), [("ensemble", "garbles"), ("bls", "drops"), ("llmapi", "drops")]
)
async def test_what_a_backend_spoils_is_logged(pair, caplog, kind, warning):
    pair(kind)
    assert warning in caplog.text


async def test_an_ensemble_that_would_lose_spaces_is_not_streamed(start, connect):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "?": 2}, "?"))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    standin = start("ensemble")
    standin.tokenizer, standin.script = pieces, "one two one"
    engine = connect(standin.url, "ensemble", tokenizer=PreTrainedTokenizerFast(tokenizer_object=pieces))
    assert await say(engine, 9) == ("one two one", "stop")


@pytest.mark.parametrize(("adds", "sent"), [("true", "Hi"), ("false", "<|im_start|>Hi")])
async def test_the_first_token_is_added_once(pair, adds, sent):
    standin, engine = pair("ensemble", add_special_tokens=adds)
    await collect(engine.generate(replace(request(1, prompt="<|im_start|>Hi"), prompt_text="Hi")))
    assert standin.requests[-1]["text_input"] == sent


@pytest.mark.parametrize("kind", KINDS)
async def test_unseeded_requests_differ(pair, kind):
    _, engine = pair(kind)
    assert await say(engine, 12, temperature=2.0) != await say(engine, 12, temperature=2.0)


async def test_features_follow_the_tensors_and_parameters(pair):
    _, plain = pair("tokens", without=("frequency_penalty", "embedding_bias"))
    assert not plain.description.features & {"frequency_penalty", "logit_bias", "regex", "logprobs"}
    with pytest.raises(RequestRejected, match="cannot honour frequency_penalty, regex"):
        await say(plain, frequency_penalty=1.0, constraint=Constraint("regex", "a"))

    standin, guided = pair("ensemble", guided_decoding_backend="xgrammar")
    await say(guided, constraint=Constraint("regex", "a"))
    sent = standin.requests[-1]
    assert (sent["guided_decoding_guide_type"], sent["guided_decoding_guide"]) == (
        "ebnf_grammar",
        'root ::= "a"\n',
    )


async def test_older_input_names_are_used(start, connect):
    standin = start("tokens")
    inputs = standin.models["tensorrt_llm"].inputs
    inputs["random_seed"], inputs["min_length"] = inputs.pop("seed"), inputs.pop("min_tokens")
    await say(connect(standin.url), seed=7, min_tokens=2)
    assert (standin.requests[-1]["random_seed"], standin.requests[-1]["min_length"]) == (7, 2)


async def test_vllm_is_sent_only_the_options_that_were_chosen(pair):
    optional = ("image", "return_cumulative_logprob", "return_logprobs", "return_num_input_tokens", *NO_COUNT)
    standin, engine = pair("vllm", without=optional)
    await say(engine, 2, temperature=0.5, seed=0, stop_token_ids=(9,))
    assert json.loads(standin.requests[-1]["sampling_parameters"]) == {
        "max_tokens": 2,
        "temperature": 0.5,
        "seed": 0,
        "stop_token_ids": [EOS, 9],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }


async def test_an_error_in_the_stream_fails_that_request_alone(pair):
    standin, engine = pair("bls")
    standin.failure = 'Traceback (most recent call last):\n  File "/models/model.py"\nValueError: no luck\n'
    with pytest.raises(EngineError, match=r"request: ValueError: no luck$") as failure:
        await say(engine)
    assert not isinstance(failure.value, EngineUnavailable)
    standin.failure = None
    assert (await say(engine))[1] == "length"


@pytest.mark.parametrize(
    ("kind", "responses", "complaint"),
    [
        ("vllm", [{"text_output": ["a"], "finish_reason": ["abort"]}], "reason 'abort'"),
        ("vllm", [{"text_output": ["a"], "finish_reason": ["None"]}], "without a finish reason"),
        ("tokens", [], "without a response"),
        ("tokens", [{"output_ids": [[[10**6]]], "sequence_length": [[1]]}], "token id 1000000"),
    ],
)
async def test_a_broken_reply_is_an_error(pair, kind, responses, complaint):
    standin, engine = pair(kind)
    standin.infer = lambda request: responses
    with pytest.raises(EngineError, match=complaint):
        await say(engine)
