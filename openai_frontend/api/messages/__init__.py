"""Anthropic's Messages API: POST /v1/messages and /v1/messages/count_tokens"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.http.replies import JsonReply, collect
from openai_frontend.api.http.routing import json_router, or_event_stream
from openai_frontend.api.http.streaming import EventStream
from openai_frontend.api.messages.errors import ERROR_RESPONSES, error_body
from openai_frontend.api.messages.inbound import counting_job, job_of
from openai_frontend.api.messages.outbound import MessageWriter, message_body
from openai_frontend.api.messages.schema import CountTokensRequest, MessageReply, MessagesRequest, TokenCount
from openai_frontend.api.services import exchange_of, services_of

__all__ = ["error_body", "router"]

router = json_router("Anthropic", responses=ERROR_RESPONSES)


@router.post(
    "/v1/messages",
    response_model=MessageReply,
    responses=or_event_stream("With `stream`: the events from message_start to message_stop."),
)
async def create_message(body: MessagesRequest, request: Request) -> Response:
    generation = await services_of(request).pipeline.start(job_of(body), exchange_of(request))
    if body.stream:
        return EventStream(request, generation, MessageWriter(generation, body.omits_thinking))
    [answer] = await collect(request, generation)
    return JsonReply(message_body(generation, answer, body.omits_thinking))


@router.post("/v1/messages/count_tokens", response_model=TokenCount)
async def count_message_tokens(body: CountTokensRequest, request: Request) -> dict[str, int]:
    _, [prompt] = await services_of(request).pipeline.tokenize(counting_job(body), exchange_of(request))
    return {"input_tokens": len(prompt.ids)}
