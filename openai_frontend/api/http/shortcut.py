"""The innermost middleware: it calls the busy routes without going through FastAPI's router.

On its way to a route, FastAPI sets up exception handlers and three exit stacks for dependencies. A route that
reads its own body uses none of them, and they cost a tenth of a short request. The router still has every
route, and gives the same reply.
"""

from __future__ import annotations

from collections.abc import Sequence

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from openai_frontend.api.http.routing import Handler, JsonRoute, Router


class Shortcut:
    def __init__(self, app: ASGIApp, routers: Sequence[Router]) -> None:
        self._app = app
        self._handlers: dict[tuple[str, str], Handler] = {}  # by method and path
        for router in routers:
            for route in router.routes:
                if isinstance(route, JsonRoute):
                    self._add(route)

    def _add(self, route: JsonRoute) -> None:
        handler = route.body_handler()
        has_path_parameters = bool(route.param_convertors)
        if handler is None or has_path_parameters:
            return
        for method in route.methods or ():
            self._handlers[method, route.path] = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = None
        exchange = scope.get("exchange")  # The gateway opens one for each HTTP request.
        if exchange is not None:
            handler = self._handlers.get((exchange.method, exchange.path))
        if handler is None:
            await self._app(scope, receive, send)
            return
        response = await handler(Request(scope, receive, send))
        await response(scope, receive, send)
