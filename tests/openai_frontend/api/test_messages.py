"""Anthropic's Messages API through the real SDK, on the replay engine."""

import json
import re
from contextlib import contextmanager
from unittest import mock

import anthropic
import pydantic
import pytest

from openai_frontend.api.messages.errors import error_body
from openai_frontend.errors import Forbidden, RateLimited, TimedOut, TooLarge, Unavailable
from tests.support.models import hf_tokenizer
from tests.support.recorded import recorded_requests
from tests.support.server import NAME, replay, serve, sse_data
from tests.support.templates import template_path
from tests.support.vocabularies import llama

KEY = "dummy"
CONTEXT = 8192
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("weather", "clock")]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


THOUGHT = "<think>\nI should look it up.\n</think>\n\n"
SCRIPT = [
    {"match": "noon in Lima", "output": "Sunny, and it is noon."},
    {"match": "sunny in Oslo", "output": call("clock", city="Lima")},
    {"match": "@loop", "output": f"{THOUGHT}One moment.\n{call('weather', city='Oslo')}"},
    {"match": "@two", "output": call("weather", city="Oslo") + "\n" + call("clock", city="Lima")},
    {"match": "@long", "output": call("weather", days=3, city="far " * 200)},
    {"match": "@huge", "output": call("weather", days=10**30)},
    {"match": "@bare", "output": call("clock")},
    {"match": "@think", "output": f'{THOUGHT}A "quoted" café 🙂\nTHE END of it'},
    {"match": "@json", "output": '{"city": "Oslo"}'},
    {"match": "@prefill", "output": " Paris."},
    {"match": "@fail", "output": "Some words, then", "finish": "error"},
    {"match": "@endless", "output": "word " * 200},
    {"match": "", "output": "Hello."},
]


@pytest.fixture(scope="module")
def server():
    flags = ["--chat-template", template_path("qwen3"), "--max-model-len", CONTEXT, "--api-key", KEY]
    with replay(SCRIPT, *flags, "--response-cache-bytes", "1000000") as running:
        running.http.headers["x-api-key"] = KEY
        yield running


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, timeout=120) as client:
        yield client


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def request(messages="hi", **fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return {"model": NAME, "max_tokens": 500, "messages": messages, **fields}


def comparable(message):
    """Without the ids, which are new each time."""
    return message.model_dump(exclude={"id": True, "content": {"__all__": {"id"}}}, exclude_none=True)


def both_ways(client, messages, **fields):
    """The reply, which must be the same streamed and not, and valid by the SDK's own types."""
    raw = client.messages.with_raw_response.create(**request(messages, **fields))
    plain = anthropic.types.Message.model_validate(raw.http_response.json())
    with client.messages.stream(**request(messages, **fields)) as stream:
        assert comparable(stream.get_final_message()) == comparable(plain)
    return plain


def engine_request(server, messages="hi", **fields):
    with server.engine_requests() as seen:
        response = server.http.post("/v1/messages", json=request(messages, **fields))
    assert response.status_code == 200, response.text
    return seen[0]


def prompt(server, messages="hi", **fields):
    return hf_tokenizer().decode(engine_request(server, messages, **fields).prompt_ids)


def with_result(**result):
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Bø"}}
    return [user("hi"), assistant([use]), user([{"type": "tool_result", "tool_use_id": "toolu_1", **result}])]


def test_thinking_and_text_are_blocks_in_order(client):
    reply = both_ways(client, "@think", thinking={"type": "enabled", "budget_tokens": 32000})
    thinking, text = reply.content
    assert (thinking.thinking, text.text) == ("I should look it up.", 'A "quoted" café 🙂\nTHE END of it')
    assert thinking.signature
    assert (reply.stop_reason, reply.stop_sequence, reply.model) == ("end_turn", None, NAME)
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_streamed_tool_loop_completes_and_gives_the_model_its_thinking_back(server, client, display):
    messages, results = [user("@loop")], {"weather": "sunny in {city}", "clock": "noon in {city}"}
    thinking = {"type": "adaptive", "display": display}
    with server.engine_requests() as seen:
        for _ in range(3):
            with client.messages.stream(**request(messages, tools=TOOLS, thinking=thinking)) as stream:
                reply = stream.get_final_message()
            answers = [
                {
                    "type": "tool_result",
                    "tool_use_id": use.id,
                    "content": results[use.name].format(**use.input),
                }
                for use in reply.content
                if use.type == "tool_use"
            ]
            assert reply.stop_reason == ("tool_use" if answers else "end_turn")
            messages += [assistant(reply.content), user(answers)]
    assert reply.content[0].text == "Sunny, and it is noon."
    assert f"{THOUGHT}One moment.\n" in hf_tokenizer().decode(seen[-1].prompt_ids)


def test_omitted_thinking_has_only_a_signature(client):
    thinking, _ = both_ways(client, "@think", thinking={"type": "adaptive", "display": "omitted"}).content
    assert thinking.thinking == "" and thinking.signature


@pytest.mark.parametrize("signature", ["c2ln", "not base64", "é", ""])
def test_thinking_from_another_server_is_tolerated(server, signature):
    blocks = [
        {"type": "thinking", "thinking": "", "signature": signature},
        {"type": "redacted_thinking", "data": "secret"},
        {"type": "text", "text": "Yes."},
    ]
    assert prompt(server, [user("a"), assistant(blocks), user("b")]) == prompt(
        server, [user("a"), assistant("Yes."), user("b")]
    )


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none"),
        ({"thinking": {"type": "adaptive"}}, "medium"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max"),
        ({"thinking": {"type": "enabled", "budget_tokens": 4095}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 4096}}, "medium"),
        ({"thinking": {"type": "enabled", "budget_tokens": 16384}}, "high"),
    ],
)
def test_thinking_chooses_the_templates_effort(server, fields, effort):
    template = server.model.template
    with mock.patch.object(template, "render", wraps=template.render) as render:
        text = prompt(server, **fields)
    assert render.call_args.args[0].reasoning_effort == effort
    assert text.endswith("</think>\n\n") == (effort == "none")


def test_events_come_in_anthropics_order_and_fit_the_sdks_types(server):
    text = server.http.post("/v1/messages", json=request("@loop", tools=TOOLS, stream=True)).text
    events = sse_data(text)
    assert re.findall("^event: (.*)", text, re.MULTILINE) == [event["type"] for event in events]
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    order = " ".join(f"{e.get('delta', {}).get('type', e['type'])}{e.get('index', '')}" for e in events)
    assert re.fullmatch(
        "message_start content_block_start0 (thinking_delta0 )+signature_delta0 content_block_stop0 "
        "content_block_start1 (text_delta1 )+content_block_stop1 "
        "content_block_start2 (input_json_delta2 )+content_block_stop2 message_delta message_stop",
        order,
    )


def test_a_quiet_stream_is_kept_alive_with_pings():
    with replay(SCRIPT, "--replay-step-ms", "150", "--heartbeat-interval", "0.02") as slow:
        body = request("@endless", stream=True, max_tokens=400)
        with slow.http.stream("POST", "/v1/messages", json=body) as response:
            assert any(line == 'data: {"type":"ping"}' for line in response.iter_lines())


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "auto"}, ["weather", "clock"]),
        ({"type": "any"}, ["weather", "clock"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "any", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "tool", "name": "weather"}, ["weather"]),
    ],
)
def test_tool_choice(server, client, choice, names):
    with server.engine_requests() as seen:
        reply = both_ways(client, "@two", tools=TOOLS, tool_choice=choice)
    assert [block.name for block in reply.content] == names
    assert (reply.stop_reason, reply.content[0].input) == ("tool_use", {"city": "Oslo"})
    assert (seen[0].constraint is None) == (choice["type"] == "auto")


def test_tools_that_cannot_be_called_stay_out_of_the_prompt(server):
    assert prompt(server, tools=TOOLS, tool_choice={"type": "none"}) == prompt(server)
    assert prompt(server, tools=[SEARCH, *TOOLS]) == prompt(server, tools=TOOLS) != prompt(server)


def test_a_strict_tool_is_enforced_and_examples_are_shown(server):
    sent = engine_request(
        server, tools=[{**TOOLS[0], "strict": True, "input_examples": [{"city": "Bergen"}]}]
    )
    assert '"city"' in sent.constraint.source
    assert "Bergen" in hf_tokenizer().decode(sent.prompt_ids)


@pytest.mark.parametrize(
    ("marker", "value", "reason"),
    [
        ("@long", {"days": 3, "city": mock.ANY}, "max_tokens"),
        ("@huge", {"days": 10**30}, "tool_use"),
        ("@bare", {}, "tool_use"),
    ],
)
def test_input_is_always_an_object(client, marker, value, reason):
    reply = both_ways(client, marker, tools=TOOLS, max_tokens=80)
    assert (reply.content[0].input, reply.stop_reason) == (value, reason)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({}, ""),
        ({"content": "rain"}, "rain"),
        ({"content": "no such city", "is_error": True}, "Error: no such city"),
        ({"content": "Error 404", "is_error": True}, "Error 404"),
        ({"content": "late", "status": "failed"}, "Error: late"),
        (
            {"content": [{"type": "text", "text": "a"}, IMAGE]},
            "a\n[image omitted: this model reads only text]",
        ),
        ({"content": [{"type": "document", "source": {"type": "text", "data": "notes"}}]}, "notes"),
        ({"content": [{"type": "search_result", "title": "t", "source": "s", "content": "c"}]}, "t\ns\nc"),
        ({"content": [{"type": "tool_reference", "tool_name": "clock"}]}, "The tool clock is available."),
    ],
)
def test_tool_results_reach_the_prompt(server, result, text):
    rendered = prompt(server, with_result(**result), tools=TOOLS)
    assert '{"city": "Bø"}' in rendered
    assert f"<tool_response>\n{text}\n</tool_response>" in rendered


def test_text_beside_a_result_follows_it(server):
    *history, last = with_result(content="rain")
    rendered = prompt(server, [*history, user("Be quick."), last], tools=TOOLS)
    assert rendered.index("rain") < rendered.index("Be quick.")


def test_system_blocks_are_joined_and_neighbours_are_one_turn(server):
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in "AB"]
    assert prompt(server, [user("x"), user("y")], system=system) == prompt(server, "x\ny", system="A\nB")
    assert prompt(server, system="A").startswith("<|im_start|>system\nA<|im_end|>")


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_prefilled_turn_is_continued(server, client, tools):
    messages = [user("@prefill"), assistant("The capital is")]
    assert prompt(server, messages).endswith("The capital is")
    assert [block.text for block in both_ways(client, messages, tools=tools).content] == [" Paris."]


def test_a_continuation_keeps_the_space_that_sentencepiece_drops_from_a_new_turn(tmp_path):
    folder = llama(tmp_path, legacy=True)
    (tmp_path / "script").write_text(json.dumps({"match": "", "output": "true"}))
    flags = ["--engine", "replay", "--replay-file", tmp_path / "script", "--served-model-name", NAME]
    flags += ["--chat-template", template_path("qwen2_5"), "--max-model-len", "1024"]
    with serve(folder, *flags) as other:
        turns = ([user("a")], [user("a"), assistant("It is")])
        replies = [other.http.post("/v1/messages", json=request(each)).json() for each in turns]
    assert [reply["content"][0]["text"] for reply in replies] == ["true", " true"]


def test_an_empty_prefill_is_an_ordinary_turn(server):
    assert prompt(server, [user("hi"), assistant("")]) == prompt(server, "hi")


def test_a_stop_sequence_is_named(client):
    reply = both_ways(client, "@think", stop_sequences=["look", "THE END"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "THE END")
    assert reply.content[1].text == 'A "quoted" café 🙂\n'


@pytest.mark.parametrize("limit", [0, 3])
def test_max_tokens(client, limit):
    reply = both_ways(client, "@endless", max_tokens=limit)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", limit)
    assert len(reply.content) == bool(limit)


def test_a_full_context_has_its_own_stop_reason(client):
    reply = both_ways(client, "@endless" + " a" * (CONTEXT - 50))
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.input_tokens + reply.usage.output_tokens == CONTEXT


def test_sampling_reaches_the_engine(server):
    sampling = engine_request(server, temperature=0.3, top_p=0.8, top_k=7).sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.max_tokens) == (0.3, 0.8, 7, 500)


def test_structured_output(server, client):
    class Place(pydantic.BaseModel):
        city: str

    with server.engine_requests() as seen:
        reply = client.messages.parse(**request("@json"), output_format=Place)
    assert reply.parsed_output == Place(city="Oslo")
    assert '"city"' in seen[0].constraint.source
    older, newer = {"output_format": FORMAT}, {"output_config": {"format": FORMAT}}
    assert engine_request(server, **older).constraint == engine_request(server, **newer).constraint


def test_counted_tokens_are_the_prompts_and_the_input_counts_add_up_to_them(client):
    fields = {
        "model": NAME,
        "messages": with_result(content="cache me"),
        "system": "Be brief.",
        "tools": TOOLS,
    }
    count = client.messages.count_tokens(**fields).input_tokens
    fields |= {"max_tokens": 9, "extra_body": {"temperature": 0}}
    fresh = client.messages.create(**fields).usage
    with client.messages.stream(**fields) as stream:
        cached = stream.get_final_message().usage
    assert (fresh.input_tokens, fresh.cache_read_input_tokens, fresh.cache_creation_input_tokens) == (
        count,
        0,
        0,
    )
    assert (cached.input_tokens, cached.cache_read_input_tokens) == (0, count)


def test_the_beta_client_and_the_list_of_models_work(client):
    reply = client.beta.messages.create(**request(), betas=["anything-2030-01-01"])
    assert reply.content[0].text == "Hello."
    assert reply._request_id.startswith("req_")
    assert [model.id for model in client.models.list()] == [NAME]


@pytest.mark.parametrize("recorded", recorded_requests("/v1/messages"), ids=lambda each: each["client"])
def test_what_real_clients_send_is_served(server, recorded):
    response = server.http.post("/v1/messages", json=recorded["body"], headers=recorded["headers"])
    assert response.status_code == 200, response.text
    last = sse_data(response.text)[-1] if recorded["body"].get("stream") else response.json()
    assert last["type"] in ("message", "message_stop")


@contextmanager
def fails(exception, kind, words):
    with pytest.raises(exception) as caught:
        yield
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == kind
    assert re.search(words, error.message), error.message
    assert caught.value.request_id


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [user([IMAGE])]}, "messages[0].content[0]"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
        ({"messages": [user([{"type": "tool_result"}])]}, "messages[0].content[0].tool_use_id"),
        (
            {"messages": [user("a"), assistant([{"type": "tool_use", "id": "1"}])]},
            "messages[1].content[0].name",
        ),
        ({"messages": [user([{"type": "tool_use", "id": "1", "name": "a"}])]}, "messages[0].content[0]"),
        ({"system": [IMAGE]}, "system[0]"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop_sequences": ["x" * 100_000]}, "stop_sequences"),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"output_format": FORMAT, "output_config": {"format": FORMAT}}, "output_format"),
        ({"messages": [user("a"), assistant("{")], "output_format": FORMAT}, "output_format"),
    ],
)
def test_a_bad_field_is_refused_by_name(client, fields, named):
    with fails(anthropic.BadRequestError, "invalid_request_error", re.escape(f"`{named}`")):
        client.messages.create(**request(), extra_body=fields)


def test_a_long_prompt_is_refused_in_the_words_that_agents_match_and_can_still_be_counted(client):
    messages = [user("a " * CONTEXT)]
    count = client.messages.count_tokens(model=NAME, messages=messages).input_tokens
    words = f"^prompt is too long: {count} tokens > {CONTEXT - 1} maximum$"
    with fails(anthropic.BadRequestError, "invalid_request_error", words):
        client.messages.create(**request(messages), stream=True)


def test_keys_and_unknown_models(server, client):
    for header in ({"x-api-key": KEY}, {"x-api-key": "", "authorization": f"Bearer {KEY}"}):
        assert server.http.post("/v1/messages", json=request(), headers=header).status_code == 200
    with fails(anthropic.AuthenticationError, "authentication_error", "incorrect"):
        client.with_options(api_key="wrong").messages.create(**request())
    with fails(anthropic.NotFoundError, "not_found_error", "other"):
        client.messages.count_tokens(model="other", messages=[user("hi")])


def test_an_engine_failure_is_an_api_error_streamed_or_not(server, client):
    with fails(anthropic.InternalServerError, "api_error", "engine failed"):
        client.messages.create(**request("@fail"))
    with fails(anthropic.APIStatusError, "api_error", "engine failed"):
        list(client.messages.create(**request("@fail"), stream=True))
    assert server.live_requests() == 0


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (Forbidden, "permission_error"),
        (TimedOut, "timeout_error"),
        (TooLarge, "request_too_large"),
        (RateLimited, "rate_limit_error"),
        (Unavailable, "overloaded_error"),
    ],
)
def test_the_other_errors_have_anthropics_types(error, kind):
    assert error_body(error("Why.")) == {"type": "error", "error": {"type": kind, "message": "Why."}}
