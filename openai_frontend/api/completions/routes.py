"""POST /v1/completions"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.completions import dialect
from openai_frontend.api.completions.schema import Completion, CompletionRequest
from openai_frontend.api.http.replies import answer
from openai_frontend.api.http.routing import Router, or_event_stream

router = Router("OpenAI", "inference")


@router.post(
    "/v1/completions",
    response_model=Completion,
    responses=or_event_stream("With `stream`: text_completion events, then [DONE]."),
)
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    return await answer(request, dialect.create_completion, body)
