import pytest

from openai_frontend.models.reply_cache import ENTRY_OVERHEAD, ReplyCache
from tests.support.chat import collect_chat, comparable
from tests.support.server import replay

TOOLS = [{"type": "function", "function": {"name": "f"}}]
SCRIPT = [
    {"match": "@call", "output": 'Well.<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'},
    {"match": "@fail", "output": "so far", "finish": "error"},
]


@pytest.fixture(scope="module")
def server():
    flags = [
        "--response-cache-bytes",
        "1000000",
        "--lora-modules",
        "tuned=unused",
        "--api-key",
        "a",
        "--api-key",
        "b",
    ]
    with replay(SCRIPT, *flags) as running:
        running.http.headers["authorization"] = "Bearer a"
        yield running


def engine_calls(server, content, **fields):
    with server.engine_requests() as seen:
        server.chat(content, **{"temperature": 0, "max_tokens": 5, **fields})
    return len(seen)


def test_a_hit_serves_the_same_reply_streamed_or_not(server):
    fields = {"temperature": 0, "tools": TOOLS, "n": 2, "logprobs": True}
    first = server.chat("@call", **fields).json()
    with server.engine_requests() as seen:
        again, streamed = server.chat("@call", **fields).json(), collect_chat(server, "@call", **fields)
    assert not seen
    assert comparable(again) == comparable(streamed)
    assert comparable(again)[0] == comparable(first)[0]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == first["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    "change",
    [
        {"max_tokens": 6},
        {"stop": "runs"},
        {"logprobs": True},
        {"model": "tuned"},
        {"cache_salt": "s"},
        {"tools": TOOLS},
    ],
)
def test_whatever_changes_the_reply_misses(server, change):
    engine_calls(server, "same")
    assert [engine_calls(server, "same", **fields) for fields in ({}, change, change)] == [0, 1, 0]


def test_keys_do_not_share_replies(server, monkeypatch):
    assert [engine_calls(server, "private") for _ in range(2)] == [1, 0]
    monkeypatch.setitem(server.http.headers, "authorization", "Bearer b")
    assert engine_calls(server, "private") == 1


@pytest.mark.parametrize(("content", "fields"), [("sampled", {"temperature": 1, "seed": 1}), ("@fail", {})])
def test_sampled_and_failed_replies_are_not_kept(server, content, fields):
    assert [engine_calls(server, content, **fields) for _ in range(2)] == [1, 1]


def test_the_least_recently_used_goes_when_the_bytes_run_out():
    cache = ReplyCache(2 * (ENTRY_OVERHEAD + 10))
    cache.put(b"a", b"1" * 10)
    cache.put(b"b", b"2" * 10)
    cache.get(b"a")
    cache.put(b"c", b"3" * 10)
    cache.put(b"huge", b"4" * 1000)
    assert [key for key in (b"a", b"b", b"c", b"huge") if cache.get(key)] == [b"a", b"c"]
    assert cache.currsize == cache.maxsize
