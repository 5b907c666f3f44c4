"""Clients that leave, wait, flood and stall."""

import asyncio
import gc
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from openai_frontend.api.common import event_stream
from openai_frontend.api.http import body, replies, streaming
from openai_frontend.generation.plan import Plan
from tests.support.server import NAME, replay, sse_data, wait_until

ENDLESS = ["--max-model-len", "1000000"]


@contextmanager
def open_request(server, stream=True, close=True, **fields):
    """A request on a socket of its own, which is read only if the test reads it."""
    payload = {"model": NAME, "messages": [{"role": "user", "content": "hi"}], "stream": stream, **fields}
    data = json.dumps(payload).encode()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60) as connection:
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\n" + b"Connection: close\r\n" * close
        connection.sendall(head + b"Content-Length: %d\r\n\r\n" % len(data) + data)
        yield connection


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b"")).decode()


def queue_state(server):
    return server.on_loop(lambda: (server.model.admission.running, server.model.admission.queued))


def test_200_clients_that_drop_in_mid_stream_and_in_mid_queue_leave_nothing_behind():
    with replay([], *ENDLESS, "--replay-step-ms", "20", "--max-concurrent-requests", "60") as server:
        with ExitStack() as clients:
            for number in range(200):
                clients.enter_context(open_request(server, stream=number % 3 > 0, n=1 + number % 2))
            wait_until(lambda: server.services.operations.open_exchanges == 200 == server.model.users)
            assert wait_until(lambda: queue_state(server)[1] >= 140) and queue_state(server)[0] == 60
        wait_until(lambda: server.services.operations.open_exchanges == 0)
        assert (server.live_requests(), server.model.users) == (0, 0)
        assert server.chat(max_tokens=1).status_code == 200


@pytest.fixture(scope="module")
def narrow():
    flags = ["--max-concurrent-requests", "1", "--max-queued-requests", "1", "--heartbeat-interval", "0.05"]
    with replay([], *ENDLESS, "--replay-step-ms", "5", *flags) as running:
        yield running


@contextmanager
def occupied(server):
    with open_request(server):
        wait_until(lambda: queue_state(server) == (1, 0))
        yield
    wait_until(lambda: queue_state(server) == (0, 0))


def test_a_full_queue_is_a_429_and_a_waiting_request_is_served_later(narrow):
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(occupied(narrow))
        waiting = second.enter_context(open_request(narrow, max_tokens=2))
        wait_until(lambda: queue_state(narrow) == (1, 1))
        refused = narrow.chat(stream=True)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert refused.headers["retry-after"] == "1"
        first.close()
        assert "data: [DONE]" in read_all(waiting)


def test_a_wait_has_a_deadline(narrow, monkeypatch):
    monkeypatch.setattr(narrow.model.admission, "_timeout", 0.05)
    with occupied(narrow):
        refused = narrow.chat(stream=True)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_timeout")


def test_more_choices_than_the_engine_has_places_take_turns(narrow):
    assert [choice["index"] for choice in narrow.chat(n=3, max_tokens=2).json()["choices"]] == [0, 1, 2]


def test_a_long_wait_is_kept_alive_with_empty_chunks(narrow, monkeypatch):
    monkeypatch.setattr(event_stream, "FIRST_STEP_TIMEOUT", 0.05)
    request = {
        "model": NAME,
        "messages": [{"role": "user", "content": "hi"}],
        "stream": True,
        "max_tokens": 1,
    }
    with ExitStack() as first:
        first.enter_context(occupied(narrow))
        with narrow.http.stream("POST", "/v1/chat/completions", json=request) as response:
            lines = (line for line in response.iter_lines() if line)
            early = sse_data("\n".join(next(lines) for _ in range(3)))
            first.close()
            assert list(lines)[-1] == "data: [DONE]"
    assert [chunk["choices"][0]["delta"] for chunk in early] == [{"role": "assistant", "content": ""}, {}, {}]


def test_a_body_that_never_arrives_times_out(narrow, monkeypatch):
    monkeypatch.setattr(body, "BODY_TIMEOUT", 0.1)
    with socket.create_connection(("127.0.0.1", narrow.http.base_url.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert read_all(connection).startswith("HTTP/1.1 408")


@pytest.mark.parametrize("own_listener", [True, False])
@pytest.mark.parametrize("padding", [0, 1 << 20])
def test_a_client_that_leaves_before_a_whole_reply_aborts_it(narrow, monkeypatch, own_listener, padding):
    if not own_listener:
        monkeypatch.setattr(replies, "connection_of", lambda request: None)
    with open_request(narrow, stream=False, unknown_field="x" * padding):
        wait_until(narrow.live_requests)
    assert wait_until(lambda: narrow.live_requests() == 0, timeout=20)


def test_a_stream_is_the_same_through_asgi_as_written_directly(narrow, monkeypatch):
    def streamed_text():
        *chunks, done = sse_data(narrow.chat(stream=True, max_tokens=40).text)
        assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    whole = narrow.chat(max_tokens=40).json()["choices"][0]["message"]["content"]
    assert streamed_text() == whole
    monkeypatch.setattr(streaming, "connection_of", lambda request: None)
    assert streamed_text() == whole


@pytest.mark.parametrize("stream", [False, True])
def test_an_answered_request_is_freed_without_the_garbage_collector(narrow, stream):
    def plans():
        return sum(type(each) is Plan for each in gc.get_objects())

    gc.collect()
    before = plans()
    gc.disable()
    try:
        for _ in range(5):
            assert narrow.chat(stream=stream, max_tokens=3).status_code == 200
        assert wait_until(lambda: plans() <= before, timeout=10)
    finally:
        gc.enable()


def test_a_client_that_pipelines_and_leaves_aborts_the_request_that_is_running(narrow):
    with open_request(narrow, close=False) as connection:
        wait_until(lambda: queue_state(narrow) == (1, 0))
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        connection.recv(100)
    wait_until(lambda: narrow.live_requests() == 0)


@pytest.mark.parametrize("body_comes_later", [False, True])
def test_a_request_that_offers_an_upgrade_is_served_with_its_body(narrow, body_comes_later):
    """Java's HttpClient offers HTTP/2 in this way, unless it is told not to."""
    data = json.dumps({"model": NAME, "prompt": "hi", "max_tokens": 3, "stream": True}).encode()
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nConnection: Upgrade, HTTP2-Settings%b\r\n"
        b"Upgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\nContent-Length: %d\r\n\r\n"
    )
    first, last = head % (b"", len(data)), head % (b", close", len(data))
    with socket.create_connection(("127.0.0.1", narrow.http.base_url.port), timeout=60) as connection:
        if body_comes_later:
            connection.sendall(first)
            wait_until(lambda: narrow.services.operations.open_exchanges, timeout=10)
            connection.sendall(data + last + data)
        else:
            connection.sendall(first + data + last + data)
        connection.settimeout(10)
        replies = read_all(connection)
    assert replies.count("HTTP/1.1 200") == replies.count("data: [DONE]") == 2


def test_a_request_for_a_tunnel_is_refused(narrow):
    with socket.create_connection(("127.0.0.1", narrow.http.base_url.port), timeout=60) as connection:
        connection.sendall(b"CONNECT /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert read_all(connection).startswith("HTTP/1.1 400")


@pytest.fixture(scope="module")
def quick():
    with replay([], *ENDLESS, "--max-backlog-tokens", "200") as running:
        yield running


def test_a_reader_that_stalls_is_cut_off(quick):
    with open_request(quick, logprobs=True, top_logprobs=20) as connection:
        wait_until(lambda: quick.model.users)
        wait_until(lambda: quick.live_requests() == 0)
        text = read_all(connection)
    assert "reader_too_slow" in text[-400:]
    assert "[DONE]" not in text


def test_a_long_reply_that_is_not_streamed_is_no_stalled_reader(quick):
    assert quick.chat(max_tokens=1000).json()["usage"]["completion_tokens"] == 1000


def test_a_huge_prompt_is_prepared_off_the_loop(quick, monkeypatch):
    encode, started, resume = quick.model.tokenizer.encode_prompt, threading.Event(), threading.Event()

    def held(prompt, salt):
        if len(prompt.text) > 1_000_000:
            started.set()
            resume.wait(60)
        return encode(prompt, salt)

    monkeypatch.setattr(quick.model.tokenizer, "encode_prompt", held)
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(quick.chat, "information " * 200_000, max_tokens=1)
        assert started.wait(60)
        try:
            assert quick.http.get("/health", timeout=30).status_code == 200
            assert quick.chat("word " * 10_000, max_tokens=1).status_code == 200
        finally:
            resume.set()
        assert huge.result().json()["usage"]["prompt_tokens"] > 200_000


async def test_a_stream_interval_gathers_tokens_after_the_first():
    with replay([], "--stream-interval", "4") as server:
        async with httpx.AsyncClient(base_url=server.url, trust_env=False) as client:
            request = {"model": NAME, "prompt": "hi", "stream": True, "max_tokens": 10}
            replies = await asyncio.gather(*(client.post("/v1/completions", json=request) for _ in range(2)))
    for reply in replies:
        assert [len(chunk["choices"][0]["text"].split()) for chunk in sse_data(reply.text)[:-1]] == [
            1,
            4,
            4,
            1,
        ]


def test_connections_that_never_finish_their_headers_are_closed():
    with replay([], "--keep-alive-timeout", "1", "--replay-step-ms", "100") as server, ExitStack() as stack:
        address = ("127.0.0.1", server.http.base_url.port)
        silent, halting, reused = (
            stack.enter_context(socket.create_connection(address, 60)) for _ in range(3)
        )
        halting.sendall(b"GET /hea")
        reused.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        wait_until(lambda: reused.recv(1000).endswith(b"}"))
        reused.sendall(b"GET /hea")
        assert server.chat(max_tokens=15).status_code == 200  # outlasts the timeout, but is not idle
        assert [read_all(connection) for connection in (silent, halting, reused)] == [""] * 3
