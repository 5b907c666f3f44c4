"""Routes that FastAPI documents as usual, but whose bodies we read ourselves.

FastAPI's own way has no limits on size or depth, parses on the event loop, and answers 422.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.http.body import parse_body
from openai_frontend.api.http.errors import ERROR_RESPONSES
from openai_frontend.api.http.replies import JsonReply


class JsonRoute(APIRoute):
    """An endpoint that takes a `body` is called with that, `request`, and its path parameters as strings.

    It returns a response, or plain JSON data. Any other endpoint is served in FastAPI's usual way.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint = self.endpoint
        schema = get_type_hints(endpoint).get("body")
        if schema is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            result = await endpoint(
                body=await parse_body(request, schema), request=request, **request.path_params
            )
            return result if isinstance(result, Response) else JsonReply(result)

        return handle


def json_router(tag: str, **options: Any) -> APIRouter:
    return APIRouter(route_class=JsonRoute, tags=[tag], **{"responses": ERROR_RESPONSES, **options})


def or_event_stream(description: str) -> dict[int | str, dict[str, Any]]:
    """Documents the streamed form of a route's reply."""
    return {
        200: {"content": {"text/event-stream": {"schema": {"type": "string", "description": description}}}}
    }
