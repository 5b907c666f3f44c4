"""The ASGI middleware around every route: it opens the exchange, checks the key, and writes all errors."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from openai_frontend.api.http.errors import ErrorBody, openai_error
from openai_frontend.api.http.replies import JsonReply
from openai_frontend.errors import as_api_error
from openai_frontend.operations.access import access_for
from openai_frontend.operations.lifetime import Operations


def route_path(scope: Scope) -> str:
    """The path that the router matches: without the prefix of --root-path."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if root and path.startswith(f"{root}/") else path


class Gateway:
    def __init__(self, app: ASGIApp, operations: Operations, error_bodies: Mapping[str, ErrorBody]) -> None:
        """`error_bodies` gives, by path prefix, the dialects whose errors are not OpenAI's."""
        self._app = app
        self._operations = operations
        self._error_bodies = error_bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        operations, method, path = self._operations, scope["method"], route_path(scope)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        exchange = scope["exchange"] = operations.begin(method, path, headers)
        scope["send_body"] = send  # A stream's events skip the wrappers that only look at a response's start.

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                added = operations.response_headers(exchange).items()
                message["headers"] = [
                    *message.get("headers", ()),
                    *((k.encode(), v.encode()) for k, v in added),
                ]
            return send(message)

        try:
            if access := access_for(method, path):
                operations.authenticate(exchange, access)
            await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            exchange.cancelled = True
        except Exception as failure:
            error = exchange.error = as_api_error(failure)
            if exchange.status is None:
                bodies = (body for prefix, body in self._error_bodies.items() if path.startswith(prefix))
                reply = JsonReply(next(bodies, openai_error)(error), error.status, error.headers)
                await reply(scope, receive, send_with_headers)
        finally:
            operations.end(exchange)
