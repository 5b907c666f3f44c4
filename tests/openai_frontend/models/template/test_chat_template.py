"""A request's options, the template's refusals, and where a template comes from."""

import json
from types import SimpleNamespace

import pytest

from engine.errors import StartupError
from openai_frontend.errors import InvalidRequest
from openai_frontend.models.conversation import Conversation, Message, ToolCall
from openai_frontend.models.template import ChatTemplate, template_source
from openai_frontend.models.text import Tokenizer
from tests.support import vocabularies
from tool_parsers import Tool

HELLO = [Message("user", "Hi")]
ECHO = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n"


def with_templates(templates):
    return SimpleNamespace(hf=SimpleNamespace(chat_template=templates))


def test_there_is_exactly_one_bos(tmp_path):
    tokenizer = Tokenizer.load(
        vocabularies.llama(tmp_path, legacy=False), trust_remote_code=False, cache_bytes=0
    )
    template = ChatTemplate("{{ bos_token }}" + ECHO, tokenizer)
    ids = tokenizer.encode_prompt(template.render(Conversation([Message("user", "<s>Hi")])), None)
    assert ids[0] == tokenizer.encode("Hi", True)[0] == tokenizer.hf.bos_token_id
    assert ids.count(ids[0]) == 1


@pytest.mark.parametrize(
    ("name", "effort", "options"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("gemma4", "low", {"enable_thinking": True}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("gptoss", "xhigh", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "minimal", {"reasoning_effort": "high"}),
        ("mistral_large_4", "minimal", {"reasoning_effort": "low"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("qwen3_8", "none", {"enable_thinking": False}),
    ],
)
def test_reasoning_effort_sets_the_templates_own_switch(model, name, effort, options):
    text = model(name).text(Conversation(HELLO, reasoning_effort=effort))
    assert text == model(name).text(Conversation(HELLO, template_kwargs=options))
    assert text != model(name).text(Conversation(HELLO))


def test_template_kwargs_win_over_reasoning_effort(model):
    both = Conversation(HELLO, reasoning_effort="none", template_kwargs={"enable_thinking": True})
    assert model("qwen3").text(both) == model("qwen3").text(Conversation(HELLO))


@pytest.mark.parametrize(
    "name", ["messages", "tools", "add_generation_prompt", "eos_token", "raise_exception"]
)
def test_template_kwargs_cannot_replace_the_request(model, name):
    with pytest.raises(InvalidRequest, match=name) as caught:
        model("qwen3").text(Conversation(HELLO, template_kwargs={name: []}))
    assert caught.value.param == "chat_template_kwargs"


def test_a_refusal_has_the_templates_words_and_the_field(model):
    with pytest.raises(InvalidRequest, match="Unexpected reasoning effort <think>wild") as caught:
        model("qwen3_8").text(Conversation(HELLO, template_kwargs={"reasoning_effort": "<think>wild"}))
    assert caught.value.param == "chat_template_kwargs"
    picky = model("{{ raise_exception('No greetings.') if messages[0].content == 'Hi' }}" + ECHO)
    with pytest.raises(InvalidRequest, match="No greetings") as caught:
        picky.text(Conversation(HELLO, template_kwargs={"unused": 1}))
    assert caught.value.param == "messages"


def test_a_bottomless_schema_is_refused(model):
    schema = {}
    for _ in range(5000):
        schema = {"items": schema}
    with pytest.raises(InvalidRequest, match="nested too deeply"):
        model("qwen3").text(Conversation(HELLO, [Tool("f", None, schema)]))


def test_a_template_stays_in_its_sandbox(model):
    for escape in ("{{ messages[0].__class__.__mro__ }}", "{{ messages[0].clear() }}"):
        with pytest.raises(InvalidRequest, match="unsafe"):
            model(escape).text(Conversation(HELLO))


@pytest.mark.parametrize("name", ["smol", "llama3_1", "qwen3", "gemma3"])
@pytest.mark.parametrize("start", ["It is", "It is ", "Hi\n", ""])
def test_a_final_message_is_continued_as_transformers_does(model, name, start):
    expected = model(name).tokenizer.hf.apply_chat_template(
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": start}],
        chat_template=model(name).source,
        continue_final_message=True,
        tokenize=False,
    )
    conversation = Conversation([*HELLO, Message("assistant", start)], continue_final_message=True)
    assert model(name).text(conversation) == expected


@pytest.mark.parametrize(
    "last", [Message("assistant", "a", None, [ToolCall("1", "f", "{}")]), Message("system", "a")]
)
def test_what_cannot_be_continued_is_refused(model, last):
    with pytest.raises(InvalidRequest) as caught:
        model("qwen3_6").text(Conversation([*HELLO, last], continue_final_message=True))
    assert caught.value.param == "continue_final_message"


def test_the_generation_prompt_can_be_left_off(model):
    assert model("smol").text(Conversation(HELLO, add_generation_prompt=False)).endswith("Hi<|im_end|>\n")


@pytest.mark.parametrize("source", ["a\n{% for m in messages %}", "a\n{{ messages | no_such_filter }}"])
def test_a_broken_template_stops_the_start(model, source):
    with pytest.raises(StartupError, match=r"^[^\n]*line 2[^\n]*--chat-template\.$"):
        model(source)


def test_named_templates_are_chosen_by_the_presence_of_tools(model):
    tool_use = "  {% if true %}\n<tool_call>{{ tools | tojson }}{% endif %}\n" + ECHO
    chosen = model(template_source(with_templates({"default": ECHO, "tool_use": tool_use, "rag": "x"}), None))
    assert chosen.text(Conversation(HELLO)) == "Hi\n"
    assert "get_time" in chosen.text(Conversation(HELLO, [Tool("get_time")]))
    assert template_source(with_templates({"tool_use": ECHO}), None) == ECHO
    assert template_source(with_templates(None), None) is None


@pytest.mark.parametrize(
    "data",
    [
        ECHO.encode("utf-8-sig"),
        ECHO.replace("\n", "\r\n").encode("utf-16"),
        ECHO.replace("\n", "\r").encode(),
        ECHO.encode("utf-16-le"),
        json.dumps({"chat_template": ECHO}).encode(),
        json.dumps({"chat_template": [{"name": "default", "template": ECHO}]}).encode(),
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "template").write_bytes(data)
    assert template_source(with_templates("other"), str(tmp_path / "template")) == ECHO


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, "Cannot read"),
        (b"", "no chat template"),
        (b"\xe9 messages", "UTF-8"),
        (b'{"chat_template": "{{ messages }}",}', "line 1: not JSON"),
        (b"{'chat_template': '{{ messages }}'}", "line 1: not JSON"),
        (b'{"chat_template": null, "note": "messages"}', "no chat template"),
    ],
)
def test_a_bad_file_is_named(tmp_path, data, reason):
    if data is not None:
        (tmp_path / "template").write_bytes(data)
    with pytest.raises(StartupError, match=reason):
        template_source(with_templates(None), str(tmp_path / "template"))
