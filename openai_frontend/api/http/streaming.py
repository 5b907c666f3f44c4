"""A generation as server-sent events.

sse-starlette runs the connection's life cycle. Events are frames of bytes that go straight to the
server, and everything that is waiting goes in one write, so that falling behind makes a stream cheaper.
"""

from __future__ import annotations

import asyncio
from typing import Any

import orjson
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.types import Send

from openai_frontend.api.services import services_of
from openai_frontend.errors import ApiError, as_api_error
from openai_frontend.generation.events import Update
from openai_frontend.generation.generation import Generation

# Some engines refuse a request only at its first step, so the status waits this many seconds for that step.
HEADER_HOLD = 5.0


def frame(data: Any, event: str | None = None) -> bytes:
    payload = b"data: " + orjson.dumps(data) + b"\n\n"
    return b"event: " + event.encode() + b"\n" + payload if event else payload


class Writer:
    """A dialect's translation out. Each method gives whole frames, or nothing."""

    def start(self) -> bytes:
        return b""

    def write(self, update: Update) -> bytes:
        raise NotImplementedError

    async def end(self) -> bytes:
        """After the last choice has finished."""
        return b""

    def heartbeat(self) -> bytes:
        """An event that says nothing. Some clients time out through comments, so prefer the dialect's own."""
        return b": waiting\n\n"

    def error(self, error: ApiError) -> bytes:
        """The last frames of a stream that failed."""
        raise NotImplementedError


class EventStream(EventSourceResponse):
    def __init__(self, request: Request, generation: Generation, writer: Writer) -> None:
        super().__init__(iter(()), ping=0)
        settings = services_of(request).settings
        generation.interval = min(settings.stream_interval, settings.max_backlog_tokens)
        self._generation = generation
        self._writer = writer
        self._send_body: Send = request.scope["send_body"]
        self._heartbeat_interval = settings.heartbeat_interval
        self._wrote = False  # since the timer last fired
        self._overdue = False
        self._timer: asyncio.TimerHandle | None = None

    async def _stream_response(self, send: Send) -> None:
        generation = self._generation
        try:
            first = await self._first_updates()  # A failure here becomes an ordinary error response.
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                last = await self._relay(first)
            except Exception as failure:
                generation.close()
                generation.exchange.error = as_api_error(failure)
                last = self._writer.error(generation.exchange.error)
            await send({"type": "http.response.body", "body": last})
        except asyncio.CancelledError:
            generation.exchange.cancelled = True
            raise
        finally:
            self._stop_timer()
            generation.close()

    async def _first_updates(self) -> list[Update]:
        generation = self._generation
        self._set_timer(HEADER_HOLD)
        await generation.wait()
        updates = generation.take()
        self._overdue = False
        self._set_timer(self._heartbeat_interval / 2)
        return updates

    async def _relay(self, updates: list[Update]) -> bytes:
        """Send events until the generation is done, and give the last of them."""
        generation, write, send = self._generation, self._writer.write, self._send_body
        body = self._writer.start()
        while True:
            for update in updates:
                body += write(update)
            if generation.done:
                return body + await self._writer.end()
            if self._overdue:
                self._overdue = False
                body = body or self._writer.heartbeat()
            if body:
                self._wrote = True
                await send({"type": "http.response.body", "body": body, "more_body": True})
                body = b""
            await generation.wait()
            updates = generation.take()

    def _tick(self) -> None:
        """One slow timer for a stream, where a timeout for each event would cost more than the event."""
        if not self._wrote:
            self._overdue = True
            self._generation.wake()
        self._wrote = False
        self._set_timer(self._heartbeat_interval / 2)

    def _set_timer(self, seconds: float) -> None:
        self._stop_timer()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
