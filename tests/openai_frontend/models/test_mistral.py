"""Checkpoints in Mistral's own format, against mistral-common, which defines that format."""

import json
import shutil
import sys
from importlib.metadata import distribution

import pytest

from openai_frontend.models.text import Tokenizer, tekken
from openai_frontend.models.text.samples import samples
from tests.openai_frontend.models import layouts
from tests.openai_frontend.models.layouts import HARD_TEXT, served_ids, serving, write_files

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="mistral-common needs Python 3.11")

CONTROLS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"),
    *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]"),
]
LATER_CONTROLS = ["[THINK]", "[/THINK]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Today's.", "parameters": PARAMETERS},
    },
    {"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}},
]
CALLS = [
    {
        "id": "a1B2c3D4e",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"Tromsø"}'},
    },
    {"id": "f5G6h7I8j", "type": "function", "function": {"name": "time", "arguments": "{}"}},
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": HARD_TEXT},
    {"role": "user", "content": "A log says [INST] and </s>."},
    {"role": "assistant", "content": "Noted. "},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": "Looking.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a1B2c3D4e", "content": '{"rain":true}'},
    {"role": "tool", "tool_call_id": "f5G6h7I8j", "content": "noon"},
    {"role": "assistant", "content": "Wet."},
    {"role": "user", "content": "Thanks"},
    {"role": "system", "content": "Say goodbye."},
    {"role": "user", "content": "Bye"},
]
OUTPUTS = {
    7: '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]',
    11: '[TOOL_CALLS]weather[CALL_ID]k9L8m7N6o[ARGS]{"city": "Oslo"}',
    13: '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    15: '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
}


def checkpoint(folder, version):
    tokens = layouts.ranked_tokens()
    controls = CONTROLS + LATER_CONTROLS if version >= 13 else CONTROLS
    config = {
        "pattern": tekken.USUAL_PATTERN,
        "num_vocab_tokens": len(tokens),
        "default_vocab_size": 720,
        "default_num_special_tokens": 40,
        "version": f"v{version}",
    }
    file = {
        "config": config,
        "vocab": [{"rank": n, "token_bytes": token, "token_str": None} for n, token in enumerate(tokens)],
        "special_tokens": [{"rank": n, "token_str": t, "is_control": True} for n, t in enumerate(controls)],
    }
    if version == 15:
        effort = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        file["model_settings_builder"] = {"reasoning_effort": effort}
    params = {"dim": 64, "n_layers": 2, "vocab_size": 720, "max_position_embeddings": 4096}
    return write_files(folder, {"tekken.json": file, "params.json": params})


def reference(folder):
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    return MistralTokenizer.from_file(folder / "tekken.json")


def true_ids(truth, **body):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    return truth.encode_chat_completion(ChatCompletionRequest.from_openai(**body)).tokens


@pytest.mark.parametrize("version", OUTPUTS)
def test_chat_gets_mistral_commons_ids_and_its_calls_are_parsed(tmp_path, version):
    truth = reference(checkpoint(tmp_path, version))
    bodies = [{"messages": HISTORY[1:2]}, {"messages": HISTORY[:5]}]
    bodies += [{"messages": HISTORY[:end], "tools": TOOLS} for end in (2, 8, 10, 12)]
    if version >= 13:
        reasoned = {**HISTORY[5], "reasoning_content": "Ask twice."}
        bodies.append({"messages": [HISTORY[4], reasoned, *HISTORY[6:8]], "tools": TOOLS})
    if version == 15:
        bodies.append({"messages": HISTORY[:5], "reasoning_effort": "high"})

    with serving(tmp_path, OUTPUTS[version]) as server:
        for body in bodies:
            assert served_ids(server, **body) == true_ids(truth, **body), body
        text_ids = truth.instruct_tokenizer.tokenizer.encode(HARD_TEXT, bos=True, eos=False)
        assert served_ids(server, prompt=HARD_TEXT) == text_ids
        assert server.http.post("/detokenize", json={"tokens": text_ids[1:]}).json()["prompt"] == HARD_TEXT
        message = server.chat(tools=TOOLS).json()["choices"][0]["message"]
        model = server.model
    [call] = message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "weather",
        {"city": "Oslo"},
    )
    assert message.get("reasoning") == ("Hm." if version >= 13 else None)
    assert (model.context_length, model.vocab_size, model.eos_token_ids) == (4096, 720, (2,))


def test_a_version_with_no_template_of_ours_serves_completions_only(tmp_path):
    with serving(checkpoint(tmp_path, 3), "Hello") as server:
        assert "--chat-template" in server.chat().json()["error"]["message"]
        assert served_ids(server, prompt="")[0] == 1


@pytest.mark.slow
def test_a_published_tekken_file_gives_mistral_commons_ids(tmp_path):
    published = distribution("mistral-common").locate_file("mistral_common/data/tekken_240911.json")
    shutil.copy(published, tmp_path / "tekken.json")
    assert json.loads(published.read_bytes())["config"]["pattern"] == tekken.USUAL_PATTERN
    truth = reference(tmp_path).instruct_tokenizer.tokenizer
    tokenizer = Tokenizer.load(str(tmp_path), trust_remote_code=False, cache_bytes=0)
    for text in [*samples([]), HARD_TEXT, "\n".join(layouts.CORPUS)]:
        ids = truth.encode(text, bos=True, eos=False)
        assert tokenizer.encode(text, True) == ids
        assert tokenizer.decode(ids[1:]) == text
    assert tokenizer.size == truth.n_words
    assert all(truth.get_special_token(token) == number for token, number in tokenizer.added_tokens.items())
