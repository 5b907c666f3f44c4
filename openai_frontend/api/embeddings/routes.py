"""POST /v1/embeddings and /v1/rerank"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.embeddings import dialect
from openai_frontend.api.embeddings.schema import EmbeddingList, EmbeddingRequest, Reranked, RerankRequest
from openai_frontend.api.http.replies import answer
from openai_frontend.api.http.routing import Router

router = Router("Embeddings", "inference")


@router.post("/v1/embeddings", response_model=EmbeddingList)
async def create_embeddings(body: EmbeddingRequest, request: Request) -> Response:
    return await answer(request, dialect.create_embeddings, body)


@router.post("/v1/rerank", response_model=Reranked)
async def rerank(body: RerankRequest, request: Request) -> Response:
    return await answer(request, dialect.rerank, body)
