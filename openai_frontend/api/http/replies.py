"""Replies that are sent whole."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from openai_frontend.api.services import services_of
from openai_frontend.generation.events import Answer
from openai_frontend.generation.generation import Generation

T = TypeVar("T")

SCORE_COST = 4  # characters to tokenize that cost as much as writing one logprob


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def on_disconnect(request: Request, leave: Callable[[], object]) -> asyncio.Task[None]:
    """Call `leave` if the client goes away. The body must have been read; cancel the task when done."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        leave()

    return asyncio.create_task(watch())


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """The result of work that is cancelled if the client leaves first."""
    task = asyncio.ensure_future(work)
    watcher = on_disconnect(request, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


async def collect(request: Request, generation: Generation) -> list[Answer]:
    """Every choice of a generation, which is aborted if the client leaves first."""
    watcher = on_disconnect(request, lambda: generation.fail(ClientDisconnect()))
    try:
        return await generation.collect()
    finally:
        watcher.cancel()


async def whole_reply(request: Request, answers: list[Answer], build: Callable[[], Any]) -> JsonReply:
    """The reply that `build` makes of these answers; off the loop, if they hold many logprobs."""
    size = 0
    for answer in answers:
        for scores in ([token.logprobs for token in answer.logprobs], answer.prompt_logprobs):
            size += SCORE_COST * len(scores) * (1 + len(scores[0].top)) if scores else 0
    return await services_of(request).pipeline.workers.run(size, lambda: JsonReply(build()))
