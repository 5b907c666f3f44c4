"""/v1/responses: create one, count its input, and read or delete a stored one."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import Query
from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.http.context import exchange_of, services_of
from openai_frontend.api.http.replies import JsonReply, answer
from openai_frontend.api.http.routing import Router, or_event_stream
from openai_frontend.api.responses import dialect, schema
from openai_frontend.api.responses.stored import StoredResponses
from openai_frontend.errors import InvalidRequest, unsupported

router = Router("OpenAI", "inference")


@router.post(
    "/v1/responses",
    response_model=schema.ResponseObject,
    responses=or_event_stream("With `stream`: numbered events, from response.created to response.completed."),
)
async def create_response(body: schema.ResponseRequest, request: Request) -> Response:
    return await answer(request, dialect.create_response, body)


@router.post("/v1/responses/input_tokens", response_model=schema.InputTokens)
async def count_input_tokens(body: schema.ResponseRequest, request: Request) -> Response:
    return await answer(request, dialect.count_input_tokens, body)


@router.get("/v1/responses/{response_id}", response_model=schema.ResponseObject)
async def retrieve_response(response_id: str, request: Request, stream: bool = False) -> Response:
    if stream:
        raise unsupported("stream", "A stored response can only be read whole.")
    return Response(await _stored(request).response(response_id), media_type="application/json")


@router.delete("/v1/responses/{response_id}", response_model=schema.DeletedResponse)
async def delete_response(response_id: str, request: Request) -> Response:
    await _stored(request).delete(response_id)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items", response_model=schema.ItemList)
async def list_input_items(
    response_id: str,
    request: Request,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Response:
    items = await _stored(request).inputs(response_id)
    if order == "desc":
        items.reverse()
    if after:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise InvalidRequest("`after` is not the id of one of this response's input items.", "after")
        items = items[ids.index(after) + 1 :]
    page = items[:limit]
    listing = {"object": "list", "data": page, "first_id": "", "last_id": "", "has_more": len(items) > limit}
    if page:
        listing["first_id"] = page[0]["id"]
        listing["last_id"] = page[-1]["id"]
    return JsonReply(listing)


def _stored(request: Request) -> StoredResponses:
    return StoredResponses(services_of(request), exchange_of(request))
