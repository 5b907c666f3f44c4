"""/tokenize and /detokenize, as vLLM has them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field
from starlette.requests import Request

from openai_frontend.api.chat.inbound import conversation_of
from openai_frontend.api.chat.schema import ChatMessage, ConversationFields
from openai_frontend.api.http.body import Items, Schema
from openai_frontend.api.http.routing import json_router
from openai_frontend.api.services import exchange_of, services_of
from openai_frontend.errors import InvalidRequest
from openai_frontend.generation.job import Job
from openai_frontend.generation.sampling import check_token_ids
from openai_frontend.models.conversation import Conversation

router = json_router("Tokens")


class TokenizeRequest(ConversationFields):
    """Give `prompt` or `messages`."""

    model: str | None = Field(None, description="The first model, by default.")
    prompt: str | None = None
    messages: Annotated[Items[ChatMessage], Field(min_length=1)] | None = None
    add_special_tokens: bool | None = Field(None, description="For `prompt`; true by default.")
    return_token_strs: bool | None = None
    chat_template: None = Field(None, description="Refused: the operator chooses the template.")


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Schema):
    model: str | None = Field(None, description="The first model, by default.")
    tokens: Items[int]


class Detokenized(BaseModel):
    prompt: str


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(body: TokenizeRequest, request: Request) -> dict[str, Any]:
    source: Conversation | Sequence[str]
    if body.prompt is not None and body.messages is None:
        source = [body.prompt]
    elif body.prompt is None and body.messages is not None:
        if body.add_special_tokens:
            raise InvalidRequest(
                "The chat template adds the special tokens of `messages`.", "add_special_tokens"
            )
        source = conversation_of(body, body.messages)
    else:
        raise InvalidRequest("Give either `prompt` or `messages`.", "prompt")
    job = Job(
        model=_name(body.model, request),
        input=source,
        add_special_tokens=body.add_special_tokens is not False,
    )
    pipeline = services_of(request).pipeline
    model, [prompt] = await pipeline.tokenize(job, exchange_of(request))
    ids, spell = prompt.ids, model.tokenizer.hf.convert_ids_to_tokens
    return {
        "count": len(ids),
        "max_model_len": model.context_length,
        "tokens": ids,
        "token_strs": await pipeline.workers.run(len(ids), lambda: spell(ids))
        if body.return_token_strs
        else None,
    }


@router.post("/detokenize", response_model=Detokenized)
async def detokenize(body: DetokenizeRequest, request: Request) -> dict[str, Any]:
    pipeline = services_of(request).pipeline
    model, _ = await pipeline.acquire(_name(body.model, request), exchange_of(request))
    check_token_ids(body.tokens, max(model.vocab_size, model.tokenizer.size), "tokens")
    return {
        "prompt": await pipeline.workers.run(len(body.tokens), lambda: model.tokenizer.decode(body.tokens))
    }


def _name(given: str | None, request: Request) -> str:
    return (
        services_of(request).registry.default_name(exchange_of(request).caller.models)
        if given is None
        else given
    )
