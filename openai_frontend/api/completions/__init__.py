"""POST /v1/completions"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.common.schema import listed_prompts
from openai_frontend.api.completions.outbound import CompletionWriter, text_completion
from openai_frontend.api.completions.schema import Completion, CompletionRequest
from openai_frontend.api.http.replies import collect, whole_reply
from openai_frontend.api.http.routing import json_router, or_event_stream
from openai_frontend.api.http.streaming import EventStream
from openai_frontend.api.services import exchange_of, services_of
from openai_frontend.errors import InvalidRequest
from openai_frontend.generation.job import Job

DEFAULT_MAX_TOKENS = 16  # OpenAI's

router = json_router("OpenAI")


@router.post(
    "/v1/completions",
    response_model=Completion,
    responses=or_event_stream("With `stream`: text_completion events, then [DONE]."),
)
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    generation = await services_of(request).pipeline.start(job_of(body), exchange_of(request))
    if body.stream:
        return EventStream(request, generation, CompletionWriter(generation, body))
    answers = await collect(request, generation)
    return await whole_reply(request, answers, lambda: text_completion(generation, answers, body))


def job_of(body: CompletionRequest) -> Job:
    n = body.n or 1
    candidates = body.best_of if body.best_of and body.best_of > 1 else n
    if candidates < n:
        raise InvalidRequest("`best_of` must be at least `n`.", "best_of")
    ranked = candidates > n
    if ranked and body.stream:
        raise InvalidRequest(
            "`best_of` cannot be streamed, since the best is known only at the end.", "best_of"
        )
    params = {"prompt_logprobs": "echo"}
    if ranked:
        params |= {"n": "best_of"} | ({"logprobs": "best_of"} if body.logprobs is None else {})
    return Job(
        input=listed_prompts(body.prompt or ""),
        n=candidates,
        add_special_tokens=body.add_special_tokens is not False,
        fallback_max_tokens=DEFAULT_MAX_TOKENS,
        params=params,
        **body.job_fields(
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=(body.logprobs or 0) if ranked else body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        ),
    )
