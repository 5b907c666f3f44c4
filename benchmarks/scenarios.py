"""The loads that `sse_load` lacks. Each checks its replies, and gives its figures by name."""

from __future__ import annotations

import asyncio
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks import sse_load
from benchmarks.sse_load import LoadError, Result, Server, connect, count_tokens, meter, send_all, text

TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
DELTA_KINDS = ("content", "tool_calls", "reasoning")


def post(server: Server, route: str, **body: Any) -> bytes:
    data = json.dumps({"model": server.model, **body}).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def chat(server: Server, messages: list[dict[str, str]], **fields: Any) -> bytes:
    options = {"include_usage": True}
    return post(
        server, "/v1/chat/completions", messages=messages, stream=True, stream_options=options, **fields
    )


def write_script(path: Path) -> Path:
    """The same words as plain text, as a call's argument and as reasoning."""
    words = text(250)
    call = json.dumps({"name": "save", "arguments": {"body": words}})
    outputs = (words, f"<tool_call>\n{call}\n</tool_call>", f"<think>\n{words}\n</think>\n\nDone.")
    lines = (
        {"match": f"@{kind}", "output": output} for kind, output in zip(DELTA_KINDS, outputs, strict=True)
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


async def scripted(server: Server, kind: str, concurrency: int, requests: int) -> Result:
    """CPU for each token of streams that are all of one kind."""
    fields = {"tools": TOOLS} if kind == "tool_calls" else {}
    batch = [
        chat(server, [{"role": "user", "content": f"@{kind} {text(16)}"}], **fields) for _ in range(requests)
    ]
    with meter(server) as cost:
        replies = await send_all(server, batch, concurrency)
    streams = [reply.events() for reply in replies]
    if not all(any(kind in e["choices"][0]["delta"] for e in events[1:-1]) for events in streams):
        raise LoadError(f"a stream carried no {kind}")
    return {
        "cpu_us_per_token": cost["server_cpu_s"] * 1e6 / sum(count_tokens(events)[0] for events in streams)
    }


async def memory_per_stream(server: Server, streams: int) -> Result:
    """Growth of resident memory, at its peak, from a fresh server that has only been warmed up."""
    await sse_load.warm_up_streams(server, 8)
    process = psutil.Process(server.pid)
    before = peak = process.memory_info().rss
    load = asyncio.ensure_future(send_all(server, sse_load.streams(server, streams, 256), streams))
    while not load.done():
        peak = max(peak, process.memory_info().rss)
        await asyncio.wait([load], timeout=0.1)
    for reply in load.result():
        reply.events()
    return {"kb_per_stream": (peak - before) / 1000 / streams}


def conversation(tokens: int) -> list[dict[str, str]]:
    """New each time, with turns of 500 tokens."""
    roles = ["user", "assistant"] * (tokens // 1000) + ["user"]
    return [{"role": role, "content": text(495)} for role in roles]


async def next_turn(server: Server, apply_chat_template: Callable[[list[dict[str, str]]], int]) -> Result:
    """Time to the first token of the turn after 100,000 tokens, and transformers' time for that prompt."""
    messages = conversation(100_000)
    ours, theirs = [], []
    async with connect(server) as connection:
        (await connection.send(chat(server, messages, max_tokens=1))).events()
        for _ in range(3):
            messages += [{"role": "assistant", "content": text(200)}, {"role": "user", "content": text(50)}]
            request = chat(server, messages, max_tokens=1)
            start = time.perf_counter()
            reply = await connection.send(request)
            ours.append(reply.arrivals[0] - start)
            start = time.perf_counter()
            length = apply_chat_template(messages)
            theirs.append(time.perf_counter() - start)
            if reply.events()[-1]["usage"]["prompt_tokens"] != length:
                raise LoadError("the prompt's length differs from transformers'")
    return {"ours_ms": statistics.median(ours) * 1e3, "transformers_ms": statistics.median(theirs) * 1e3}


async def complete(server: Server, count: int, prompt_tokens: int, max_tokens: int) -> float:
    """Seconds for `count` greedy completions at once, of new random prompts."""
    fields = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    prompts = ([random.randrange(1000, 40_000) for _ in range(prompt_tokens)] for _ in range(count))
    batch = [post(server, "/v1/completions", prompt=prompt, **fields) for prompt in prompts]
    start = time.perf_counter()
    replies = await send_all(server, batch, count)
    seconds = time.perf_counter() - start
    for usage in (json.loads(reply.checked_body())["usage"] for reply in replies):
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (prompt_tokens, max_tokens):
            raise LoadError(f"a reply has the wrong length: {usage}")
    return seconds


async def model_speed(server: Server) -> Result:
    """Output tokens per second of wall time, prefill included; and prompt tokens per second."""
    await complete(server, 1, 16, 2)
    return {
        "alone": 64 / await complete(server, 1, 128, 64),
        "eight": 8 * 64 / await complete(server, 8, 128, 64),
        "prefill": 1024 / await complete(server, 1, 1024, 1),
    }
