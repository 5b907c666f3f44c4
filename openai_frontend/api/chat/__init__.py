"""POST /v1/chat/completions"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.chat.inbound import job_of
from openai_frontend.api.chat.outbound import ChatStyle, ChatWriter, chat_completion
from openai_frontend.api.chat.schema import ChatCompletion, ChatRequest
from openai_frontend.api.http.replies import collect, whole_reply
from openai_frontend.api.http.routing import json_router, or_event_stream
from openai_frontend.api.http.streaming import EventStream
from openai_frontend.api.services import exchange_of, services_of

router = json_router("OpenAI")


@router.post(
    "/v1/chat/completions",
    response_model=ChatCompletion,
    responses=or_event_stream("With `stream`: chat.completion.chunk events, then [DONE]."),
)
async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
    services = services_of(request)
    generation = await services.pipeline.start(job_of(body), exchange_of(request))
    style = ChatStyle(services.settings.reasoning_field, functions=body.uses_functions)
    if body.stream:
        return EventStream(request, generation, ChatWriter(generation, style, body.stream_options))
    answers = await collect(request, generation)
    return await whole_reply(request, answers, lambda: chat_completion(generation, answers, style))
