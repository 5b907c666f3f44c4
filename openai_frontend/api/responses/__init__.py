"""/v1/responses: create one, count its input, and read or delete a stored one."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query
from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.common.schema import unsupported
from openai_frontend.api.http.replies import SCORE_COST, JsonReply, collect
from openai_frontend.api.http.routing import json_router, or_event_stream
from openai_frontend.api.http.streaming import EventStream
from openai_frontend.api.responses import schema
from openai_frontend.api.responses.inbound import Turn, refuse_unsupported, turn_of
from openai_frontend.api.responses.response_writer import ResponseWriter
from openai_frontend.api.responses.stored import StoredResponses
from openai_frontend.api.services import exchange_of, services_of
from openai_frontend.errors import InvalidRequest
from openai_frontend.generation.limits import check_limit
from openai_frontend.store import open_store

ITEM_COST = 20  # characters to tokenize that cost as much as translating one item, or one of its parts


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_store(app.state.services.settings) as app.state.store:
        yield


router = json_router("OpenAI", lifespan=_lifespan)


@router.post(
    "/v1/responses",
    response_model=schema.ResponseObject,
    responses=or_event_stream("With `stream`: numbered events, from response.created to response.completed."),
)
async def create_response(body: schema.ResponseRequest, request: Request) -> Response:
    pipeline, stored = services_of(request).pipeline, StoredResponses(request)
    will_store = stored.will_store(body.store)
    turn = await _read_turn(body, request, stored)
    generation = await pipeline.start(turn.job, exchange_of(request))
    writer = ResponseWriter(turn, generation, stored if will_store else None)
    if body.stream:
        return EventStream(request, generation, writer)
    (answer,) = await collect(request, generation)
    size = SCORE_COST * len(answer.logprobs) * (1 + (body.top_logprobs or 0))
    await pipeline.workers.run(size, partial(writer.output.write_whole, answer))
    return JsonReply(await writer.finish())


@router.post("/v1/responses/input_tokens", response_model=schema.InputTokens)
async def count_input_tokens(body: schema.ResponseRequest, request: Request) -> dict[str, Any]:
    turn = await _read_turn(body, request, StoredResponses(request))
    _, (prompt,) = await services_of(request).pipeline.tokenize(turn.job, exchange_of(request))
    return {"object": "response.input_tokens", "input_tokens": len(prompt.ids)}


@router.get("/v1/responses/{response_id}", response_model=schema.ResponseObject)
async def retrieve_response(response_id: str, request: Request, stream: bool = False) -> Response:
    if stream:
        raise unsupported("stream", "A stored response can only be read whole.")
    return Response(await StoredResponses(request).response(response_id), media_type="application/json")


@router.delete("/v1/responses/{response_id}", response_model=schema.DeletedResponse)
async def delete_response(response_id: str, request: Request) -> Response:
    await StoredResponses(request).delete(response_id)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items", response_model=schema.ItemList)
async def list_input_items(
    response_id: str,
    request: Request,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Response:
    items = await StoredResponses(request).inputs(response_id)
    if order == "desc":
        items.reverse()
    if after:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise InvalidRequest("`after` is not the id of one of this response's input items.", "after")
        items = items[ids.index(after) + 1 :]
    page = items[:limit]
    ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
    return JsonReply({"object": "list", "data": page, **ends, "has_more": len(items) > limit})


async def _read_turn(body: schema.ResponseRequest, request: Request, stored: StoredResponses) -> Turn:
    services = services_of(request)
    refuse_unsupported(body)
    given = body.input if isinstance(body.input, list) else []
    references = [item.id for item in given if isinstance(item, schema.ItemReference)]
    if body.previous_response_id or references:  # The model and the rates are checked before the store works.
        await services.pipeline.acquire(body.model, exchange_of(request))
    past = await stored.past(body.previous_response_id) if body.previous_response_id else []
    check_limit(len(past) + len(given), services.settings.max_messages, "input", "items, with earlier turns")
    referenced = await stored.referenced(references) if references else {}
    lists = [value for item in (*given, *(body.tools or ())) for value in vars(item).values()]
    count = len(past) + len(given) + sum(len(value) for value in lists if isinstance(value, list))
    return await services.pipeline.workers.run(ITEM_COST * count, partial(turn_of, body, past, referenced))
