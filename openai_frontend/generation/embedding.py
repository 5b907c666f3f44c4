"""The road of an embedding or rerank request: checked against its model, tokenized, queued, encoded."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from engine.protocol import EncoderInput
from openai_frontend.errors import ContextLengthExceeded, InvalidRequest
from openai_frontend.generation.limits import check_limit
from openai_frontend.generation.pipeline import Pipeline, wrong_task
from openai_frontend.generation.sampling import check_token_ids
from openai_frontend.generation.workers import INLINE_SIZE
from openai_frontend.models.admission import Ticket
from openai_frontend.models.served import EncodingModel
from openai_frontend.operations.exchange import Exchange

# No more of a text is tokenized than this many characters for each token of the context.
MAX_CHARACTERS_PER_TOKEN = 128
SHORTEST_TRUNCATION = 8  # leaves room for the special tokens of a pair


@dataclass(frozen=True, slots=True, kw_only=True)
class EncodeJob:
    model: str
    task: Literal["embed", "rerank"]
    inputs: Sequence[str | list[int]]  # texts to embed, or documents to rank
    query: str | None = None  # what the documents are ranked against
    dimensions: int | None = None
    truncate: int | None = None  # cut each input to this many tokens; -1 is the context length
    param: str = "input"  # the request field that holds the inputs


async def encode(pipeline: Pipeline, job: EncodeJob, exchange: Exchange) -> NDArray[np.float32]:
    """One row for each input: its embedding, or its relevance. Cancelling this drops the work."""
    exchange.operation = "embeddings" if job.task == "embed" else "rerank"
    model, _ = await pipeline.acquire(job.model, exchange)
    if not isinstance(model, EncodingModel) or model.task != job.task:
        raise wrong_task(job.model, model)
    check_limit(len(job.inputs), pipeline.settings.max_inputs, job.param, "inputs")
    _check(job, model)
    model.admission.check_room(exchange.caller.id)
    size = INLINE_SIZE + sum(len(item) + len(job.query or "") for item in job.inputs)
    most = pipeline.settings.max_body_bytes + INLINE_SIZE
    check_limit(size, most, job.param, "characters, with the query counted for each document")
    inputs = await pipeline.workers.run(size, lambda: [_tokenize(item, job, model) for item in job.inputs])
    tokens = sum(len(item.token_ids) for item in inputs)
    await pipeline.reserve_tokens(exchange, tokens)

    admitted = asyncio.get_running_loop().create_future()
    ticket = Ticket(
        exchange.caller.id,
        1,
        lambda: None if admitted.done() else admitted.set_result(None),
        lambda error: None if admitted.done() else admitted.set_exception(error),
    )
    exchange.queued_at = monotonic()
    try:
        model.admission.enter(ticket)
        await admitted
        exchange.admitted_at = monotonic()
        exchange.prompt_tokens = tokens
        rows = await model.engine.encode(inputs)
    finally:
        model.admission.leave(ticket)
    return _shorten(rows, job.dimensions, model) if job.dimensions else rows


def _check(job: EncodeJob, model: EncodingModel) -> None:
    width = model.engine.description.dimensions
    if job.dimensions is not None and not 1 <= job.dimensions <= width:
        raise InvalidRequest(f"`dimensions` must be from 1 to {width} for this model.", "dimensions")
    if (
        job.truncate not in (None, -1)
        and not SHORTEST_TRUNCATION <= (job.truncate or 0) <= model.context_length
    ):
        raise InvalidRequest(
            f"`truncate_prompt_tokens` must be -1, or from {SHORTEST_TRUNCATION} to {model.context_length}.",
            "truncate_prompt_tokens",
        )
    if not model.settings.allow_token_input and any(isinstance(item, list) for item in job.inputs):
        raise InvalidRequest(
            "Token ids are refused as `input`, because clients send the ids of OpenAI's vocabulary, which "
            "would give wrong vectors. Send text: in LangChain, set check_embedding_ctx_length=False. "
            "To take this model's own ids, start the server with --allow-token-input.",
            job.param,
        )


def _tokenize(item: str | list[int], job: EncodeJob, model: EncodingModel) -> EncoderInput:
    context = model.context_length
    truncate = job.truncate or (-1 if model.settings.truncate_inputs else None)
    limit = context if truncate == -1 else truncate
    if isinstance(item, list):
        check_token_ids(item, model.vocab_size, job.param)
        encoded = EncoderInput(item[:limit])
    else:
        texts = [item] if job.query is None else [job.query, item]
        most = context * MAX_CHARACTERS_PER_TOKEN
        if limit is None and max(map(len, texts)) > most:
            raise _too_long(job, context, context + 1, at_least=True)
        encoded = model.inputs.tokenize([text[:most] for text in texts], limit)
    if len(encoded.token_ids) > context:
        raise _too_long(job, context, len(encoded.token_ids))
    if not encoded.token_ids:
        raise InvalidRequest(f"`{job.param}` holds a text that makes no tokens.", job.param)
    return encoded


def _too_long(job: EncodeJob, context: int, count: int, at_least: bool = False) -> ContextLengthExceeded:
    error = ContextLengthExceeded(context, count, job.param, at_least=at_least)
    error.message += (
        " To cut it instead, send truncate_prompt_tokens: -1, or start the server with --truncate-inputs."
    )
    return error


def _shorten(rows: NDArray[np.float32], dimensions: int, model: EncodingModel) -> NDArray[np.float32]:
    rows = np.array(rows[:, :dimensions], order="C")
    if model.engine.description.normalized:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return rows
