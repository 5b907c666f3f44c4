"""Reading a request's body within the operator's limits, and checking it against its schema."""

from __future__ import annotations

import asyncio
import re
from functools import partial
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect, Request

from openai_frontend.api.services import exchange_of, services_of
from openai_frontend.errors import InvalidRequest, RateLimited, TimedOut, TooLarge
from openai_frontend.generation.limits import check_limit
from openai_frontend.settings.server import LimitSettings

BODY_TIMEOUT = 120.0  # seconds for a whole body to arrive
LARGE_BODY = 1 << 20
BUDGET_BODIES, LEAST_BUDGET = 16, 512 << 20  # all large bodies together: this many of the largest, or this
PARSING_COST = 16  # bytes of JSON that cost as much as tokenizing one character

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
DEPTH_CHANGE = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
# Escapes that are whole, as the group, and then half a surrogate pair.
SURROGATES = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)

T = TypeVar("T")


class Schema(BaseModel):
    """A part of a request. Unknown keys are ignored: clients move faster than servers."""

    model_config = ConfigDict(strict=True, extra="ignore")

    # Fields whose length is checked before any of their items is, each with the setting that limits it.
    limited_lists: ClassVar[dict[str, str]] = {}


S = TypeVar("S", bound=Schema)

# JSON does not tell 100 from 100.0, and some clients cannot either.
WHOLE = BeforeValidator(
    lambda value: int(value) if isinstance(value, float) and value.is_integer() else value
)
Integer = Annotated[int, WHOLE]
Items = Annotated[list[T], Field(fail_fast=True)]  # a list that reports its first bad item, not a million


async def read_body(request: Request) -> bytes:
    limit = services_of(request).settings.max_body_bytes
    headers = exchange_of(request).headers
    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise _too_large(limit)
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise InvalidRequest("Compressed bodies are not supported. Send the body without Content-Encoding.")
    # Cancelling the task at a deadline costs less than a task for each read, and works before Python 3.11.
    task = asyncio.current_task()
    loop = asyncio.get_running_loop()
    deadline = loop.time() + BODY_TIMEOUT
    timer = loop.call_at(deadline, task.cancel) if task else None
    try:
        return await _receive_all(request, limit)
    except asyncio.CancelledError:
        if loop.time() < deadline - 0.01:
            raise
        raise TimedOut(
            f"The body did not arrive within {BODY_TIMEOUT:g} seconds.", headers={"connection": "close"}
        ) from None
    finally:
        if timer:
            timer.cancel()


async def _receive_all(request: Request, limit: int) -> bytes:
    body, reserved = bytearray(), 0
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        if len(body) > limit:
            raise _too_large(limit)
        if len(body) >= reserved + LARGE_BODY:
            _reserve(request, len(body) - reserved, limit)
            reserved = len(body)
        if not message.get("more_body"):
            return bytes(body)


def _reserve(request: Request, size: int, limit: int) -> None:
    """Charge a large body to a budget for all of them, of which one caller may take half."""
    held, exchange = services_of(request).large_bodies, exchange_of(request)
    budget, caller = max(LEAST_BUDGET, BUDGET_BODIES * limit), exchange.caller.id
    if held.total() + size > budget or held[caller] + size > budget // 2:
        message = "The server is busy with other large requests. Please retry."
        raise RateLimited(message, code="queue_full", headers={"retry-after": "1"})
    held[caller] += size
    exchange.cleanups.append(lambda: held.subtract({caller: size}))


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"The request body is larger than this server's limit of {limit} bytes.")


def parse_json(body: bytes, limits: LimitSettings) -> Any:
    _check_structure(body, limits)
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        failure = error
    # JavaScript clients cut strings in the middle of an emoji, and would resend them for ever after a 400.
    mended = body.removeprefix(b"\xef\xbb\xbf")
    if "surrogate" in failure.msg and mended.count(b"\\") <= limits.max_json_values:
        mended = SURROGATES.sub(lambda found: found[1] or b"\\ufffd", mended)
    try:
        return orjson.loads(mended)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}.") from error


def _check_structure(body: bytes, limits: LimitSettings) -> None:
    """Bound the depth and the number of values before a parser spends memory on them."""
    if len(body) <= limits.max_json_values and body.count(b"[") + body.count(b"{") <= limits.max_json_depth:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_STRUCTURE)
    values = marks.count(b'"') // 4  # at least: a key and its value have four quotes
    if values <= limits.max_json_values:
        marks = b"".join(marks.split(b'"')[::2])
        values = len(marks) - marks.count(b"]") - marks.count(b"}")
    if values > limits.max_json_values:
        message = (
            f"The request body holds more than this server's limit of {limits.max_json_values} JSON values."
        )
        raise InvalidRequest(message, code="limit_exceeded")
    changes = np.frombuffer(marks[: 2 * values].translate(DEPTH_CHANGE), np.int8)
    if changes.cumsum(dtype=np.int32).max(initial=0) > limits.max_json_depth:
        message = (
            f"The request body is nested deeper than this server's limit of {limits.max_json_depth} levels."
        )
        raise InvalidRequest(message, code="limit_exceeded")


def validate(schema: type[S], value: Any, limits: LimitSettings) -> S:
    if not isinstance(value, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    for name, setting in schema.limited_lists.items():
        if isinstance(items := value.get(name), list):
            check_limit(len(items), getattr(limits, setting), name, "items")
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise _explain(error, value) from None


async def parse_body(request: Request, schema: type[S]) -> S:
    services = services_of(request)
    body = await read_body(request)
    return await services.pipeline.workers.run(
        len(body) // PARSING_COST, partial(_parse, schema, body, services.settings)
    )


def _parse(schema: type[S], body: bytes, limits: LimitSettings) -> S:
    return validate(schema, parse_json(body, limits), limits)


def _explain(error: ValidationError, body: dict[str, Any]) -> InvalidRequest:
    """Name the field at fault. Of a union's failed branches, the one that got furthest is the one meant."""
    problems = [
        (_path(e["loc"], body, e["type"] == "missing"), e) for e in error.errors(include_url=False)[:50]
    ]
    path, problem = problems[0]
    for other_path, other in problems[1:]:
        if len(other_path) > len(path) and other_path[: len(path)] == path:
            path, problem = other_path, other
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in path).lstrip(".")
    if problem["type"] == "missing":
        return InvalidRequest(
            f"Missing required parameter `{param}`.", param, code="missing_required_parameter"
        )
    reasons = dict.fromkeys(e["msg"][:300].removeprefix("Value error, ") for at, e in problems if at == path)
    return InvalidRequest(f"Invalid `{param}`: {'; or '.join(reasons)}.", param, code="invalid_value")


def _path(location: tuple[int | str, ...], value: Any, missing: bool) -> list[int | str]:
    """A location without the labels that pydantic adds for the branches of unions."""
    path: list[int | str] = []
    for position, part in enumerate(location, 1):
        if missing and position == len(location):
            path.append(part)
        elif (isinstance(value, dict) and part in value) or (
            isinstance(value, list) and isinstance(part, int)
        ):
            path.append(part)
            value = value[part]  # type: ignore[index]
    return path
