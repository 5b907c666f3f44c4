"""Text completions on the wire. The reply's classes only document it: replies are built as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, cast

from pydantic import BaseModel, Field

from openai_frontend.api.body import WHOLE, Items
from openai_frontend.api.common.schema import CompletionUsage, Count, GenerationRequest

TokenIds = Annotated[Items[int], Field(min_length=1)]


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[Items[str], Field(min_length=1)]
        | Annotated[Items[TokenIds], Field(min_length=1)]
        | None
    )
    max_tokens: Count | None = Field(None, description="16 by default. 0 only scores the prompt.")
    max_completion_tokens: Count | None = Field(None, description="Wins over `max_tokens`.")
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=20), WHOLE] | None = None
    best_of: Count | None = None
    add_special_tokens: bool | None = None

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        if not isinstance(self.prompt, list):
            return [self.prompt or ""]
        if isinstance(self.prompt[0], int):
            return [cast("list[int]", self.prompt)]
        return cast("Sequence[str | list[int]]", self.prompt)


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]


class Completion(BaseModel):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage
