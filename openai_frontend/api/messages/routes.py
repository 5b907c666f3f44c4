"""POST /v1/messages and /v1/messages/count_tokens"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.http.replies import answer
from openai_frontend.api.http.routing import Router, or_event_stream
from openai_frontend.api.messages import dialect
from openai_frontend.api.messages.errors import ERROR_RESPONSES
from openai_frontend.api.messages.schema import CountTokensRequest, MessageReply, MessagesRequest, TokenCount

router = Router("Anthropic", "inference", responses=ERROR_RESPONSES)


@router.post(
    "/v1/messages",
    response_model=MessageReply,
    responses=or_event_stream("With `stream`: the events from message_start to message_stop."),
)
async def create_message(body: MessagesRequest, request: Request) -> Response:
    return await answer(request, dialect.create_message, body)


@router.post("/v1/messages/count_tokens", response_model=TokenCount)
async def count_message_tokens(body: CountTokensRequest, request: Request) -> Response:
    return await answer(request, dialect.count_tokens, body)
