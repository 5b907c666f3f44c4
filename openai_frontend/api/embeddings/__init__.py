"""POST /v1/embeddings and /v1/rerank"""

from __future__ import annotations

import base64
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request

from openai_frontend.api.common.schema import listed_prompts
from openai_frontend.api.embeddings.schema import EmbeddingList, EmbeddingRequest, Reranked, RerankRequest
from openai_frontend.api.http.replies import while_connected
from openai_frontend.api.http.routing import json_router
from openai_frontend.api.services import exchange_of, services_of
from openai_frontend.generation.embedding import EncodeJob, encode

router = json_router("Embeddings")


@router.post("/v1/embeddings", response_model=EmbeddingList)
async def create_embeddings(body: EmbeddingRequest, request: Request) -> dict[str, Any]:
    job = EncodeJob(
        model=body.model,
        task="embed",
        inputs=listed_prompts(body.input),
        dimensions=body.dimensions,
        truncate=body.truncate_prompt_tokens,
    )
    rows = np.ascontiguousarray(await _encode(request, job), "<f4")
    packed = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row).decode() if packed else row,
        }
        for index, row in enumerate(rows)
    ]
    return {"object": "list", "model": body.model, "data": data, "usage": _usage(request)}


@router.post("/v1/rerank", response_model=Reranked)
async def rerank(body: RerankRequest, request: Request) -> dict[str, Any]:
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    job = EncodeJob(
        model=body.model,
        task="rerank",
        inputs=texts,
        query=body.query,
        truncate=body.truncate_prompt_tokens,
        param="documents",
    )
    scores = (await _encode(request, job))[:, 0].tolist()
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({} if body.return_documents is False else {"document": {"text": texts[index]}})
        for index in sorted(range(len(texts)), key=scores.__getitem__, reverse=True)[: body.top_n]
    ]
    return {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": body.model,
        "results": results,
        "usage": _usage(request),
    }


async def _encode(request: Request, job: EncodeJob) -> NDArray[np.float32]:
    return await while_connected(request, encode(services_of(request).pipeline, job, exchange_of(request)))


def _usage(request: Request) -> dict[str, int]:
    tokens = exchange_of(request).prompt_tokens
    return {"prompt_tokens": tokens, "total_tokens": tokens}
