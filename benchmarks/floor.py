"""The least that a Python server can spend on a streamed token: one bare ASGI `send` of a finished event.

    python -m benchmarks.floor PORT STEP_MS

It runs on uvicorn, httptools and uvloop, as the real server does. It has no framework, engine, tokenizer,
metrics or log, and one task sends every stream's events.
"""

from __future__ import annotations

import asyncio
import json
import sys
import time
from dataclasses import dataclass

import uvicorn
from starlette.types import Message, Receive, Scope, Send

CHUNK = {
    "id": "chatcmpl-" + "0" * 24,
    "object": "chat.completion.chunk",
    "created": 0,
    "model": "floor",
    "choices": [{"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}],
}
EVENT: Message = {
    "type": "http.response.body",
    "body": b"data: " + json.dumps(CHUNK).encode() + b"\n\n",
    "more_body": True,
}


@dataclass(eq=False)
class OpenStream:
    send: Send
    tokens_left: int
    finished: asyncio.Event


class Floor:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._streams: list[OpenStream] = []
        self._ticker: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = json.loads((await receive())["body"])  # The benchmark's requests arrive in one piece.
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        stream = OpenStream(send, request["max_tokens"], asyncio.Event())
        self._streams.append(stream)
        if self._ticker is None:
            self._ticker = asyncio.create_task(self._tick())
        await stream.finished.wait()
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _tick(self) -> None:
        due = time.monotonic()
        while self._streams:
            due += self._step_seconds
            await asyncio.sleep(due - time.monotonic())
            for stream in self._streams.copy():
                await stream.send(EVENT)
                stream.tokens_left -= 1
                if not stream.tokens_left:
                    self._streams.remove(stream)
                    stream.finished.set()
        self._ticker = None


if __name__ == "__main__":
    port, step_ms = sys.argv[1:]
    uvicorn.run(Floor(float(step_ms) / 1000), port=int(port), lifespan="off", access_log=False)
