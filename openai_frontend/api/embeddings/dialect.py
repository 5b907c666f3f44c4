"""Embeddings and reranking, from their requests to their replies."""

from __future__ import annotations

import base64
import secrets
from typing import Any

import numpy as np

from openai_frontend.api.common.replies import Reply, to_json
from openai_frontend.api.common.schema import listed_prompts
from openai_frontend.api.embeddings.schema import EmbeddingRequest, RerankRequest
from openai_frontend.api.services import Services
from openai_frontend.generation.embedding import EncodeJob, encode
from openai_frontend.operations.exchange import Exchange

LITTLE_ENDIAN_FLOAT32 = "<f4"  # what clients read base64 as


async def create_embeddings(services: Services, exchange: Exchange, body: EmbeddingRequest) -> Reply:
    job = EncodeJob(
        model=body.model,
        task="embed",
        inputs=listed_prompts(body.input),
        dimensions=body.dimensions,
        truncate=body.truncate_prompt_tokens,
    )
    rows = await encode(services.pipeline, job, exchange)
    data = []
    for index, row in enumerate(np.ascontiguousarray(rows, LITTLE_ENDIAN_FLOAT32)):
        embedding = base64.b64encode(row).decode() if body.encoding_format == "base64" else row
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return to_json({"object": "list", "model": body.model, "data": data, "usage": _usage(exchange)})


async def rerank(services: Services, exchange: Exchange, body: RerankRequest) -> Reply:
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    job = EncodeJob(
        model=body.model,
        task="rerank",
        inputs=texts,
        query=body.query,
        truncate=body.truncate_prompt_tokens,
        param="documents",
    )
    rows = await encode(services.pipeline, job, exchange)
    scores = rows[:, 0].tolist()
    best_first = sorted(range(len(texts)), key=lambda index: scores[index], reverse=True)
    results = []
    for index in best_first[: body.top_n]:
        result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
        if body.return_documents is not False:
            result["document"] = {"text": texts[index]}
        results.append(result)
    reply_id = f"rerank-{secrets.token_hex(12)}"
    return to_json({"id": reply_id, "model": body.model, "results": results, "usage": _usage(exchange)})


def _usage(exchange: Exchange) -> dict[str, int]:
    return {"prompt_tokens": exchange.prompt_tokens, "total_tokens": exchange.prompt_tokens}
