"""Health checks."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel
from starlette.requests import Request

from openai_frontend.api.http.context import services_of
from openai_frontend.api.http.routing import Router
from openai_frontend.errors import Unavailable, shutting_down

router = Router("Health", "health")


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(request: Request) -> Health:
    """503 once only a restart can help."""
    if not services_of(request).alive:
        raise Unavailable("An engine has died.")
    return Health()


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready")
async def ready(request: Request) -> Health:
    """503 while the server drains, or while an engine is down."""
    services = services_of(request)
    if services.pipeline.draining:
        raise shutting_down()
    if not services.ready:
        raise Unavailable("An engine is down.")
    return Health()
