"""What a route can reach, given its request."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI
from starlette.requests import Request

from openai_frontend.api.services import Services
from openai_frontend.operations.exchange import Exchange


class App(FastAPI):
    def __init__(self, services: Services, **options: Any) -> None:
        super().__init__(**options)
        self.services = services


def services_of(request: Request) -> Services:
    app: App = request.scope["app"]
    return app.services


def exchange_of(request: Request) -> Exchange:
    """The exchange that the gateway opened for this request."""
    exchange: Exchange = request.scope["exchange"]
    return exchange
