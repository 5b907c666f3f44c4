"""Embeddings and reranking on the wire. The replies' classes only document them."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field

from openai_frontend.api.common.schema import Prompts
from openai_frontend.api.common.validation import Integer, Items, Positive, Schema

TRUNCATE = Field(None, description="Cut each input to this many tokens, or with -1 to the context length.")


class EmbeddingRequest(Schema):
    model: str
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    truncate_prompt_tokens: Integer | None = TRUNCATE


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class InputUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage


class Document(Schema):
    text: str


class RerankRequest(Schema):
    limited_lists: ClassVar = {"documents": "max_inputs"}

    model: str
    query: str
    documents: Annotated[Items[str | Document], Field(min_length=1)]
    top_n: Positive | None = None
    return_documents: bool | None = Field(None, description="True by default.")
    truncate_prompt_tokens: Integer | None = TRUNCATE


class RerankResult(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None


class Reranked(BaseModel):
    id: str
    model: str
    results: list[RerankResult] = Field(description="The most relevant first.")
    usage: InputUsage
