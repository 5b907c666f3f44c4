"""Chat completions, Responses and Messages: one conversation gives one prompt and one reply in all three."""

import json

import pytest

from tests.support.server import NAME, replay
from tests.support.templates import template_path

SYSTEM, THOUGHT, RESULT = "Be brief.", "I should look it up.", "Rain."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather.", "parameters": SCHEMA, "strict": False}
PAST = {"name": "weather", "arguments": '{"city": "Rome"}'}


def call(city):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': {'city': city}})}\n</tool_call>"


THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"
SCRIPT = [
    {"match": "@text", "output": f'{THINKING}A "café" 🙂\n\nand more'},
    {"match": "@calls", "output": f"{THINKING}One moment.\n{call('Oslo')}\n{call('Lima')}"},
    {"match": "@cut", "output": f"{THINKING}{'word ' * 500}"},
]


@pytest.fixture(scope="module")
def server():
    with replay(SCRIPT, "--chat-template", template_path("qwen3")) as running:
        yield running


def post(server, path, **body):
    response = server.http.post(path, json={"model": NAME, **body})
    assert response.status_code == 200, response.text
    return response.json()


def by_chat(server, question):
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": question},
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [{"id": "c1", "function": PAST}]},
        {"role": "tool", "tool_call_id": "c1", "content": RESULT},
    ]
    tools = [{"type": "function", "function": FUNCTION}]
    reply = post(server, "/v1/chat/completions", messages=messages, tools=tools, max_tokens=200)
    message, usage = reply["choices"][0]["message"], reply["usage"]
    calls = [each["function"] for each in message.get("tool_calls", ())]
    return (
        message["content"],
        message["reasoning"],
        [(each["name"], json.loads(each["arguments"])) for each in calls],
        (
            usage["prompt_tokens"],
            usage["completion_tokens"],
            usage["completion_tokens_details"]["reasoning_tokens"],
        ),
    )


def by_responses(server, question):
    items = [
        {"role": "user", "content": question},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        {"type": "function_call", "call_id": "c1", **PAST},
        {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    ]
    tools = [{"type": "function", **FUNCTION}]
    reply = post(
        server, "/v1/responses", instructions=SYSTEM, input=items, tools=tools, max_output_tokens=200
    )
    output, usage = reply["output"], reply["usage"]
    return (
        "".join(part["text"] for item in output if item["type"] == "message" for part in item["content"]),
        "".join(part["text"] for item in output if item["type"] == "reasoning" for part in item["content"]),
        [(item["name"], json.loads(item["arguments"])) for item in output if item["type"] == "function_call"],
        (usage["input_tokens"], usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]),
    )


def by_messages(server, question):
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Rome"}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": THOUGHT, "signature": "x"}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT}]},
    ]
    tools = [{"name": "weather", "description": "The weather.", "input_schema": SCHEMA}]
    reply = post(server, "/v1/messages", system=SYSTEM, messages=messages, tools=tools, max_tokens=200)
    blocks, usage = reply["content"], reply["usage"]
    prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
    return (
        "".join(block.get("text", "") for block in blocks),
        "".join(block.get("thinking", "") for block in blocks),
        [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"],
        (prompt_tokens, usage["output_tokens"], usage["output_tokens_details"]["thinking_tokens"]),
    )


@pytest.mark.parametrize(("question", "calls"), [("@text", 0), ("@calls", 2), ("@cut", 0)])
def test_the_same_script_gives_the_same_text_reasoning_calls_and_usage(server, question, calls):
    with server.engine_requests() as seen:
        chat, responses, messages = (by(server, question) for by in (by_chat, by_responses, by_messages))
    assert chat == responses == messages
    assert seen[0].prompt_ids == seen[1].prompt_ids == seen[2].prompt_ids
    assert chat[0] and chat[1] == THOUGHT and len(chat[2]) == calls and all(chat[3])
