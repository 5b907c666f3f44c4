"""OpenAI's error body, which every route uses unless its dialect has its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from openai_frontend.errors import ApiError

ErrorBody = Callable[[ApiError], dict[str, Any]]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: ErrorDetail


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The request was refused"},
    "5XX": {"model": ErrorResponse, "description": "The server or its engine failed"},
}


def openai_error(error: ApiError) -> dict[str, Any]:
    return {"error": {"message": error.message, "type": error.type, "param": error.param, "code": error.code}}
