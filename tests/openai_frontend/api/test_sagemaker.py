"""/ping and /invocations. Embedding and rerank bodies are tested in kserve/test_encoders.py."""

import json

import pytest

from tests.openai_frontend.operations.watching import bearer, keyed
from tests.support.server import NAME, sse_data

ANSWER = "One two three four"
CHAT = {"messages": [{"role": "user", "content": "hello"}]}
PROMPT = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
BINARY = "application/vnd.sagemaker-triton.binary+json;json-header-size="


@pytest.fixture(scope="module")
def server():
    with keyed({"web": {}, "narrow": {"models": ["other"]}}, names=(NAME, "other")) as running:
        yield running


def invoke(server, body, key="web"):
    return server.http.post("/invocations", json=body, headers=bearer(key))


def test_ping_is_open_and_fails_during_a_drain(server, monkeypatch):
    assert server.http.get("/ping").status_code == server.http.post("/ping").status_code == 200
    monkeypatch.setattr(server.services.pipeline, "draining", True)
    assert server.http.get("/ping").status_code == 503


def test_each_body_gets_its_own_apis_reply(server):
    assert invoke(server, CHAT).json()["choices"][0]["message"]["content"] == ANSWER
    assert invoke(server, {"prompt": "hello"}).json()["choices"][0]["text"] == ANSWER
    assert invoke(server, {"text_input": "hello"}).json()["text_output"] == ANSWER
    assert invoke(server, {"inputs": [PROMPT | {"data": ["hello"]}]}).json()["outputs"][0]["data"] == [ANSWER]


def test_a_body_may_ask_for_a_stream(server):
    *chunks, done = sse_data(invoke(server, CHAT | {"stream": True}).text)
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == ANSWER
    assert done == "[DONE]"
    events = sse_data(invoke(server, {"text_input": "hello", "stream": True}).text)
    assert "".join(event["text_output"] for event in events) == ANSWER


def test_the_model_is_the_one_named_or_the_callers_first(server):
    assert invoke(server, CHAT).json()["model"] == NAME
    assert invoke(server, CHAT, "narrow").json()["model"] == "other"
    assert invoke(server, {"text_input": "hello", "model": "other"}).json()["model_name"] == "other"
    assert invoke(server, CHAT | {"model": NAME}, "narrow").status_code == 404


def test_binary_tensors_give_their_header_size_in_the_content_type(server):
    tensor = PROMPT | {"parameters": {"binary_data_size": 9}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = bearer("web") | {"content-type": f"{BINARY}{len(head)}"}
    response = server.http.post("/invocations", content=head + b"\5\0\0\0hello", headers=headers)
    size = int(response.headers["content-type"].removeprefix(BINARY))
    assert response.content[size + 4 :].decode() == ANSWER


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "JSON object"),
        ({"inputs": "text"}, "`messages`"),
        (CHAT | {"model": 1}, "`model`"),
        (CHAT | {"top_p": 2}, "`top_p`"),
        ({"input": "text"}, "does not serve this route"),
    ],
)
def test_refusals(server, body, message):
    response = invoke(server, body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
