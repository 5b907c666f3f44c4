"""POST /v1/chat/completions"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.chat import dialect
from openai_frontend.api.chat.schema import ChatCompletion, ChatRequest
from openai_frontend.api.http.replies import answer
from openai_frontend.api.http.routing import Router, or_event_stream

router = Router("OpenAI", "inference")


@router.post(
    "/v1/chat/completions",
    response_model=ChatCompletion,
    responses=or_event_stream("With `stream`: chat.completion.chunk events, then [DONE]."),
)
async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
    return await answer(request, dialect.create_chat_completion, body)
