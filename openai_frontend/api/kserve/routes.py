"""KServe's HTTP routes. In each, `model` may hold slashes, and may end in /versions/1."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api import health
from openai_frontend.api.http.body import PARSING_COST, Schema, parse_json, read_body, validate
from openai_frontend.api.http.routing import json_router
from openai_frontend.api.kserve import catalog
from openai_frontend.api.kserve.bodies import LENGTH_HEADER, Parameters
from openai_frontend.api.kserve.http import answer_generate, answer_infer, read_payload
from openai_frontend.api.services import exchange_of, services_of


class ErrorReply(BaseModel):
    error: str


class ControlBody(Schema):
    ready: bool = False
    parameters: Parameters | None = None


router = json_router("KServe", responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}})


def split_version(path: str) -> tuple[str, str]:
    name, found, version = path.rpartition("/versions/")
    return (name, version) if found and "/" not in version else (path, "")


@router.get("/v2/health/live")
async def server_live(request: Request) -> dict[str, bool]:
    await health.health(request)
    return {"live": True}


@router.get("/v2/health/ready")
async def server_ready(request: Request) -> dict[str, bool]:
    await health.ready(request)
    return {"ready": True}


@router.get("/v2")
async def server_metadata() -> dict[str, Any]:
    return catalog.server_metadata()


@router.post("/v2/models/{model:path}/infer")
async def infer(model: str, request: Request) -> Response:
    payload = await read_payload(request, request.headers.get(LENGTH_HEADER))
    return await answer_infer(request, *split_version(model), payload)


@router.post("/v2/models/{model:path}/generate")
async def generate(model: str, request: Request) -> Response:
    return await answer_generate(request, *split_version(model), await read_payload(request), events=False)


@router.post("/v2/models/{model:path}/generate_stream")
async def generate_stream(model: str, request: Request) -> Response:
    return await answer_generate(request, *split_version(model), await read_payload(request), events=True)


@router.get("/v2/models/{model:path}/ready")
async def model_ready(model: str, request: Request) -> dict[str, Any]:
    name, version = split_version(model)
    catalog.check_model_ready(services_of(request), exchange_of(request), name, version)
    return {"name": name, "ready": True}


@router.get("/v2/models/{model:path}/config")
async def model_config(model: str, request: Request) -> dict[str, Any]:
    return catalog.model_config(services_of(request), exchange_of(request), *split_version(model))


@router.get("/v2/models/{model:path}")
async def model_metadata(model: str, request: Request) -> dict[str, Any]:
    if f"/{model}".endswith(("/stats", "/trace/setting")):
        raise catalog.missing_extension(f"/v2/models/{model}")
    return catalog.model_metadata(services_of(request), exchange_of(request), *split_version(model))


@router.post("/v2/repository/index")
async def repository_index(request: Request) -> list[dict[str, str]]:
    only_ready = (await _control_body(request)).ready
    return catalog.repository_index(services_of(request), exchange_of(request), only_ready)


@router.post("/v2/repository/models/{model:path}/load")
async def load_model(model: str, request: Request) -> Response:
    parameters = (await _control_body(request)).parameters or {}
    await catalog.load(services_of(request), exchange_of(request), model, parameters)
    return Response()


@router.post("/v2/repository/models/{model:path}/unload")
async def unload_model(model: str, request: Request) -> Response:
    await catalog.unload(services_of(request), exchange_of(request), model)
    return Response()


@router.api_route("/v2/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
async def other_extensions(rest: str, request: Request) -> Response:
    raise catalog.missing_extension(f"{request.method} /v2/{rest}")


async def _control_body(request: Request) -> ControlBody:
    """The body may be left out."""
    services, body = services_of(request), await read_body(request) or b"{}"
    return await services.pipeline.workers.run(
        len(body) // PARSING_COST,
        lambda: validate(ControlBody, parse_json(body, services.settings), services.settings),
    )
