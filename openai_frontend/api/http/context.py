"""What a route can reach, given its request."""

from __future__ import annotations

from starlette.requests import Request

from openai_frontend.api.services import Services
from openai_frontend.operations.exchange import Exchange


def services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


def exchange_of(request: Request) -> Exchange:
    """The exchange that the gateway opened for this request."""
    exchange: Exchange = request.scope["exchange"]
    return exchange
