"""Stored responses, as a client and an operator see them."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.redis_server import redis_server
from tests.support.responses import collect, post, respond, stream, text_of
from tests.support.server import NAME, replay, replay_arguments, spawn
from tests.support.spec import check_spec

VERSION_1 = Path(__file__).parents[2] / "store" / "version_1.sql"
RECALL = [{"match": "My name is Ada", "output": "Hello, Ada."}]


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def refusal(reply):
    return reply.status_code, reply.json()["error"]["param"], reply.json()["error"]["code"]


def test_a_response_is_retrieved_until_it_is_deleted(server):
    for response in (respond(server, "@think"), collect(stream(server, "@think"))):
        url = f"/v1/responses/{response['id']}"
        assert server.http.get(url).json() == response
        assert server.http.get(url, params={"stream": True}).status_code == 400
        assert server.http.delete(url).json() == {"id": response["id"], "object": "response", "deleted": True}
        again = (server.http.get(url), server.http.delete(url), server.http.get(f"{url}/input_items"))
        assert [reply.status_code for reply in again] == [404] * 3


def test_store_false_keeps_nothing(server):
    response = respond(server, "@hello", store=False)
    assert response["store"] is False
    reply = post(server, previous_response_id=response["id"])
    assert refusal(reply) == (400, "previous_response_id", "previous_response_not_found")


def test_a_chain_is_the_whole_conversation_without_its_instructions(server, prompt_of):
    first = respond(server, "@think", instructions="Old rule.")
    second = collect(stream(server, "Go on.", previous_response_id=first["id"]))
    whole = [user("@think"), *first["output"], user("Go on."), *second["output"], user("And?")]
    prompt = prompt_of("And?", previous_response_id=second["id"], instructions="New rule.")
    assert prompt == prompt_of(whole, instructions="New rule.")
    assert "Old rule." not in prompt


def test_a_chain_with_a_deleted_start_is_refused(server):
    first = respond(server, "@hello")
    second = respond(server, previous_response_id=first["id"])
    server.openai.responses.delete(first["id"])
    assert server.openai.responses.retrieve(second["id"]).id == second["id"]
    reply = post(server, previous_response_id=second["id"])
    assert refusal(reply) == (400, "previous_response_id", "previous_response_not_found")
    assert "not whole" in reply.text
    assert server.http.get(f"/v1/responses/{second['id']}/input_items").status_code == 404


def test_a_reference_stands_for_a_stored_item(server, prompt_of):
    output = respond(server, "@think")["output"]
    references = [{"type": "item_reference", "id": output[0]["id"]}, {"id": output[1]["id"]}]
    assert prompt_of([user("a"), *references, user("b")]) == prompt_of([user("a"), *output, user("b")])
    for unknown in ("msg_1", output[0]["id"] + "ff"):
        assert refusal(post(server, [{"id": unknown}]))[:2] == (404, "input")


def test_references_cannot_multiply_a_large_item(server):
    padded = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "x" * 100_000}]}
    response = respond(server, [padded, user("@hello")])
    item = server.openai.responses.input_items.list(response["id"], order="asc").data[0]
    assert refusal(post(server, [{"id": item.id}] * 1000)) == (400, "input", "limit_exceeded")


def test_input_items_are_paged_over_the_chain(server):
    first = respond(server, [user("@think"), user("one", id="same"), user("two", id="same")])
    second = respond(server, "three", previous_response_id=first["id"])
    pages = server.openai.responses.input_items.list
    texts = [item.content[0].text for item in pages(second["id"], order="asc", limit=2)]
    assert texts == ["@think", "one", "two", *map(text_of, first["output"]), "three"]
    assert [item.content[0].text for item in pages(second["id"], limit=4)] == texts[::-1]
    url = f"/v1/responses/{second['id']}/input_items"
    for name, value in (("after", "msg_1"), ("limit", 0), ("order", "up")):
        assert refusal(server.http.get(url, params={name: value}))[:2] == (400, name)


def test_every_kind_of_item_is_listed_as_the_openai_document_says(server, shared):
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}]
    items = [
        {"type": "additional_tools", "tools": tools},
        user("@hello"),
        {"type": "reasoning"},
        {"role": "assistant", "content": "Well."},
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "x"},
        {"type": "tool_search_call", "call_id": "c", "arguments": {}},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "y"},
        {"type": "tool_search_output", "call_id": "c", "tools": tools},
    ]
    listed = server.http.get(f"/v1/responses/{respond(server, items)['id']}/input_items").json()
    assert len(listed["data"]) == len(items)
    check_spec(shared, "ResponseItemList", listed)
    counted = server.http.post("/v1/responses/input_tokens", json={"model": NAME, "input": items})
    check_spec(shared, "TokenCountsResource", counted.json())


def test_one_key_never_sees_the_responses_of_another():
    mine, theirs = ({"authorization": f"Bearer {key}"} for key in ("first", "second"))
    with replay(RECALL, "--api-key", "first", "--api-key", "second") as keyed:
        response = respond(keyed, "My name is Ada", headers=mine)
        url = f"/v1/responses/{response['id']}"

        def statuses(headers):
            replies = [
                post(keyed, previous_response_id=response["id"], headers=headers),
                post(keyed, [{"id": response["output"][0]["id"]}], headers=headers),
                keyed.http.get(url, headers=headers),
                keyed.http.get(f"{url}/input_items", headers=headers),
                keyed.http.delete(url, headers=headers),
            ]
            return [reply.status_code for reply in replies]

        assert statuses({}) == [401] * 5
        assert statuses(theirs) == [400, 404, 404, 404, 404]
        assert statuses(mine) == [200] * 5


def test_the_store_can_be_turned_off(tmp_path):
    with replay(RECALL, "--disable-store", "--store-path", tmp_path / "r.db") as off:
        response = respond(off, "My name is Ada")
        assert response["store"] is False
        assert off.http.get(f"/v1/responses/{response['id']}").status_code == 404
        for name, value in (("previous_response_id", response["id"]), ("store", True)):
            assert refusal(post(off, **{name: value})) == (400, name, "store_disabled")
    assert not list(tmp_path.iterdir())


def test_a_store_that_cannot_be_written_fails_only_those_who_ask_for_it(tmp_path):
    (tmp_path / "taken").touch()
    with replay(RECALL, "--store-path", tmp_path / "taken" / "r.db") as broken:
        ask = "My name is Ada"
        assert respond(broken, ask)["store"] is collect(stream(broken, ask))["store"] is False
        assert refusal(post(broken, ask, store=True)) == (503, None, "store_unavailable")
        assert stream(broken, ask, store=True)[-1]["type"] == "response.failed"
        (tmp_path / "taken").unlink()
        assert respond(broken, ask)["store"] is True


def test_a_conversation_stored_by_the_first_release_continues(tmp_path):
    with closing(sqlite3.connect(tmp_path / "r.db")) as database:
        database.executescript(VERSION_1.read_text())
        (last,) = database.execute("SELECT id FROM responses WHERE children = 0").fetchone()
    with replay([], "--store-path", tmp_path / "r.db") as later, later.engine_requests() as seen:
        assert later.openai.responses.retrieve(last).output_text == "It is sunny."
        respond(later, "Thanks.", previous_response_id=last, max_output_tokens=1)
        prompt = later.model.tokenizer.decode(seen[0].prompt_ids)
    places = [prompt.index(text) for text in ("The weather?", "Oslo", "sunny, 21", "It is sunny.", "Thanks.")]
    assert places == sorted(places)


@pytest.mark.slow
def test_a_conversation_continues_after_kill_9(tmp_path):
    arguments, env = replay_arguments(tmp_path, RECALL), {"XDG_DATA_HOME": str(tmp_path)}
    body = {"model": NAME, "input": "My name is Ada", "stream": True}
    with spawn(*arguments, env=env) as first:
        with first.clients.http.stream("POST", "/v1/responses", json=body) as reply:
            last = next(line for line in reply.iter_lines() if '"response.completed"' in line)
            first.process.kill()
        previous = json.loads(last.removeprefix("data: "))["response"]["id"]
    with spawn(*arguments, env=env) as second:
        response = respond(second.clients, "Who am I?", previous_response_id=previous)
    assert text_of(response["output"][0]) == "Hello, Ada."
    assert (tmp_path / "openai-frontend" / "responses.db").exists()


@pytest.mark.slow
def test_a_response_stored_through_one_server_continues_through_another():
    with redis_server() as url, replay(RECALL, "--store-url", url) as one:
        previous = respond(one, "My name is Ada")["id"]
        with replay(RECALL, "--store-url", url) as other:
            response = respond(other, "Who am I?", previous_response_id=previous)
    assert text_of(response["output"][0]) == "Hello, Ada."


def test_a_chain_cannot_grow_past_the_size_of_a_body():
    unread = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "x" * 6000}]}
    turn = [{**unread, "content": [{"type": "reasoning_text", "text": "hm"}]}, user("hi")]
    with replay([{"output": "ok"}], "--max-body-bytes", 10_000) as small:
        first = respond(small, turn)
        second = respond(small, turn, previous_response_id=first["id"])
        reply = post(small, previous_response_id=second["id"])
        assert refusal(reply) == (400, "previous_response_id", "limit_exceeded")
        assert len(small.http.get(f"/v1/responses/{second['id']}/input_items").json()["data"]) == 5


def test_a_token_limit_that_cannot_be_repeated_is_refused(server):
    assert refusal(post(server, max_output_tokens=1e30)) == (400, "max_output_tokens", "invalid_value")
    assert respond(server, "@hello", max_output_tokens=2**63 - 1)["max_output_tokens"] == 2**63 - 1
