"""What a response holds, streamed and not."""

import json

import openai
import pydantic
import pytest

from tests.support.responses import collect, comparable, post, respond, stream, text_of
from tests.support.server import NAME, replay
from tests.support.spec import check_spec

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "name": "weather", "parameters": CITY},
    {"type": "function", "name": "now"},
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "get"}]},
    {"type": "tool_search", "execution": "client"},
    {"type": "web_search"},
]
SCORED = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}


class weather(pydantic.BaseModel):
    city: str


def both_ways(server, input, **fields):
    plain = respond(server, input, **fields)
    assert comparable(collect(stream(server, input, **fields))) == comparable(plain)
    return plain


def summary(response):
    return [(item["type"], text_of(item), item["status"]) for item in response["output"]]


def test_text_and_usage_are_those_of_chat(server):
    response, chat = both_ways(server, "@think"), server.chat("@think").json()
    message, usage = chat["choices"][0]["message"], response["usage"]
    assert [text_of(item) for item in response["output"]] == [message["reasoning"], message["content"]]
    assert (usage["input_tokens"], usage["output_tokens"], usage["output_tokens_details"]) == (
        chat["usage"]["prompt_tokens"],
        chat["usage"]["completion_tokens"],
        chat["usage"]["completion_tokens_details"],
    )
    assert summary(both_ways(server, "@hello")) == [
        ("message", 'Hello, 100% "naïve" 😀 friend.', "completed")
    ]


def test_items_come_in_the_order_written(server):
    reasoning, message, first, second = both_ways(server, "@everything", tools=TOOLS)["output"]
    assert (reasoning["summary"], text_of(reasoning).strip()) == ([], "Let me think.")
    assert text_of(message).strip() == "Looking."
    assert [(c["name"], json.loads(c["arguments"])) for c in (first, second)] == [
        ("weather", {"city": "Oslo"}),
        ("now", {}),
    ]
    assert first["call_id"] != second["call_id"]
    single = both_ways(server, "@everything", tools=TOOLS, parallel_tool_calls=False)
    assert [item["type"] for item in single["output"]] == ["reasoning", "message", "function_call"]


def test_a_custom_tool_gets_plain_text(server):
    (item,) = both_ways(server, "@patch", tools=TOOLS)["output"]
    assert (item["type"], item["name"]) == ("custom_tool_call", "patch")
    assert item["input"] == 'BEGIN\n+ say "é😀" \\ twice\nEND\n'


def test_a_namespace_comes_back_beside_the_bare_name(server):
    calls = both_ways(server, "@spaces", tools=TOOLS)["output"]
    assert [(c.get("namespace"), c["name"]) for c in calls] == [("goals", "get")] * 3 + [(None, "unheard_of")]


def test_a_search_for_tools_is_its_own_item(server):
    (item,) = both_ways(server, "@search", tools=TOOLS)["output"]
    assert (item["type"], item["execution"]) == ("tool_search_call", "client")
    assert item["arguments"] == {"query": "goal"}


def test_an_empty_answer_is_still_a_message(server):
    assert summary(both_ways(server, "@empty")) == [("message", "", "completed")]


@pytest.mark.parametrize(
    ("input", "limit", "kind"),
    [("@hello", 3, "message"), ("@think", 6, "reasoning"), ("@far", 40, "function_call")],
)
def test_the_token_limit_leaves_the_last_item_incomplete(server, input, limit, kind):
    response = both_ways(server, input, tools=TOOLS, max_output_tokens=limit)
    assert (response["status"], response["completed_at"]) == ("incomplete", None)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(item["type"], item["status"]) for item in response["output"]] == [(kind, "incomplete")]
    assert response["usage"]["output_tokens"] == limit


@pytest.mark.parametrize("input", ["@hello", "@think", "@everything", "@after"])
def test_logprobs_are_those_of_the_message_alone(server, input):
    output = both_ways(server, input, tools=TOOLS, **SCORED)["output"]
    (part,) = [item["content"][0] for item in output if item["type"] == "message"]
    spelt = bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode()
    assert spelt.strip() == part["text"].strip()
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


def test_a_failure_in_mid_stream_ends_with_error_and_failed(server):
    *before, error, failed = stream(server, "@fail")
    assert (error["type"], error["code"], error["error"]["code"]) == ("error", "engine_error", "engine_error")
    response = failed["response"]
    assert (failed["type"], response["error"]["code"]) == ("response.failed", "server_error")
    assert summary(response) == [("message", "so far so good", "incomplete")]
    assert "response.output_item.done" not in [event["type"] for event in before]
    assert server.http.get(f"/v1/responses/{response['id']}").status_code == 404
    with pytest.raises(openai.APIError, match="engine failed"):
        list(server.openai.responses.create(model=NAME, input="@fail", stream=True))


def test_a_failure_before_any_output_is_an_ordinary_error(server):
    assert post(server, "@fail").status_code == post(server, "@dead", stream=True).status_code == 500


def test_silence_is_filled_with_in_progress_events():
    flags = ("--replay-step-ms", 100, "--heartbeat-interval", 0.02)
    with replay([], *flags) as slow:
        events = stream(slow, max_output_tokens=5)
    assert [event["type"] for event in events].count("response.in_progress") > 1
    assert collect(events)["usage"]["output_tokens"] == 5


@pytest.mark.parametrize(
    ("input", "fields"),
    [
        ("@everything", {**SCORED, "tool_choice": {"type": "allowed_tools", "tools": TOOLS[:2]}}),
        ("@patch", {"tool_choice": {"type": "custom", "name": "patch"}, "reasoning": {"effort": "low"}}),
        ("@search", {"metadata": {"a": "b"}, "instructions": "Be brief.", "max_output_tokens": 12}),
        ("@search", {}),
        ("@fail", {"text": {"format": {"type": "json_schema", "schema": CITY}}}),
    ],
)
def test_events_and_bodies_match_the_openai_document(server, shared, input, fields):
    events = stream(server, input, tools=TOOLS, **fields)
    for event in {(event["type"], event.get("output_index")): event for event in events}.values():
        check_spec(shared, "ResponseStreamEvent", event)
    if input != "@fail":
        check_spec(shared, "Response", respond(server, input, tools=TOOLS, **fields))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_sdk_completes_a_tool_loop(server, streamed, stored):
    def ask(**fields):
        fields |= {"model": NAME, "tools": [openai.pydantic_function_tool(weather)], "store": stored}
        if not streamed:
            return server.openai.responses.parse(**fields)
        with server.openai.responses.stream(**fields) as events:
            return events.get_final_response()

    question = [{"role": "user", "content": "@weather"}]
    first = ask(input=question)
    assert first.output[-1].parsed_arguments == weather(city="Oslo")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "sunny, 21"}
    if stored:
        second = ask(input=[result], previous_response_id=first.id)
    else:
        second = ask(input=[*question, *first.output, result])
    assert second.output_text == "It is sunny."
    assert second.usage.input_tokens > first.usage.total_tokens


def test_the_sdk_parses_a_text_format(server):
    with server.engine_requests() as seen:
        response = server.openai.responses.parse(model=NAME, input="@json", text_format=weather)
    assert response.output_parsed == weather(city="Oslo")
    assert '"city"' in seen[0].constraint.source
