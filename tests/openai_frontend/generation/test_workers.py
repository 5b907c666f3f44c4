"""A large request is rendered and tokenized off the event loop, whichever of its parts is large."""

import threading

import pytest

from openai_frontend.generation import pipeline
from tests.support.server import NAME, replay

LARGE = "word " * 4000
CALL = {"id": LARGE, "type": "function", "function": {"name": "f", "arguments": "{}"}}
QUESTION = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def server():
    with replay([], "--max-model-len", "100000") as running:
        yield running


@pytest.fixture
def threads(monkeypatch):
    """For each job, whether a worker thread prepared it."""
    seen = []
    make_plan = pipeline.make_plan

    def watched(*arguments):
        seen.append(threading.current_thread().name.startswith("prepare"))
        return make_plan(*arguments)

    monkeypatch.setattr(pipeline, "make_plan", watched)
    return seen


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"function": {"name": "f", "parameters": {"properties": {"a": {"enum": [LARGE]}}}}}]},
        {"chat_template_kwargs": {"notes": LARGE}},
        {"messages": [{**QUESTION, "name": LARGE}]},
        {"messages": [QUESTION, {"role": "assistant", "tool_calls": [CALL]}, QUESTION]},
    ],
    ids=["schema", "template_kwargs", "name", "call_id"],
)
def test_any_large_part_goes_to_a_thread(server, threads, fields):
    server.chat(max_tokens=1).raise_for_status()
    server.chat(max_tokens=1, **fields).raise_for_status()
    assert threads == [False, True]


def test_stored_history_counts_too(server, threads):
    create = server.openai.responses.create
    first = create(model=NAME, input=[{"role": "user", "content": LARGE}], max_output_tokens=2)
    create(model=NAME, input="more", previous_response_id=first.id, max_output_tokens=2)
    create(
        model=NAME,
        input=[{"type": "item_reference", "id": first.output[0].id}, QUESTION],
        max_output_tokens=2,
    )
    assert threads == [True, True, False]
