"""An event stream as an HTTP response. sse-starlette runs the connection, and sees a client leave."""

from __future__ import annotations

from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from openai_frontend.api.common.event_stream import EventStream
from openai_frontend.api.http.context import exchange_of

# The ASGI extension under which our own listener offers a `DirectOutput`. Other servers have none, and then
# every event goes through sse-starlette and `send`.
DIRECT_OUTPUT = "openai_frontend.direct_output"


class EventStreamResponse(EventSourceResponse):
    def __init__(self, request: Request, stream: EventStream) -> None:
        extensions = request.scope.get("extensions") or {}
        direct = extensions.get(DIRECT_OUTPUT, {}).get("output")
        # The stream has its own heartbeat, in its dialect's form, so the library's ping is off.
        super().__init__(stream.frames(direct), ping=0)
        self._stream = stream
        self._exchange = exchange_of(request)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().__call__(scope, receive, send)
        if not self._stream.ended:
            self._exchange.cancelled = True
