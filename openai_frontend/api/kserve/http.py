"""Answering `infer` and `generate` over HTTP, for KServe's routes and for SageMaker's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from openai_frontend.api.http.body import PARSING_COST, read_body, validate
from openai_frontend.api.http.replies import JsonReply, while_connected
from openai_frontend.api.http.streaming import EventStream, Writer, frame
from openai_frontend.api.kserve.bodies import (
    LENGTH_HEADER,
    GenerateBody,
    Payload,
    error_body,
    flat_outputs,
    heading,
    parse_payload,
    read_inference,
    write_outputs,
)
from openai_frontend.api.kserve.inference import TextReply, blaming_tensors, infer, start_text
from openai_frontend.api.kserve.types import Inference
from openai_frontend.api.services import exchange_of, services_of
from openai_frontend.errors import ApiError
from openai_frontend.generation.events import Update


async def read_payload(request: Request, json_length: str | None = None) -> Payload:
    services, body = services_of(request), await read_body(request)
    return await services.pipeline.workers.run(
        len(body) // PARSING_COST, partial(parse_payload, body, json_length, services.settings)
    )


async def answer_infer(request: Request, model: str, version: str, payload: Payload) -> Response:
    services = services_of(request)
    body, inference = await services.pipeline.workers.run(
        payload.size // PARSING_COST, partial(read_inference, model, version, payload, services.settings)
    )
    outputs = await while_connected(request, infer(services, exchange_of(request), inference))
    with blaming_tensors():
        content, json_length = await services.pipeline.workers.run(
            sum(output.array.size for output in outputs), partial(write_outputs, model, body, outputs)
        )
    if json_length is None:
        return Response(content, media_type="application/json")
    return Response(content, headers={LENGTH_HEADER: str(json_length)}, media_type="application/octet-stream")


async def answer_generate(
    request: Request, model: str, version: str, payload: Payload, *, events: bool | None
) -> Response:
    """As server-sent events or as one object. With `events` None, the body's own `stream` decides."""
    services = services_of(request)
    body = await services.pipeline.workers.run(
        payload.size // PARSING_COST, partial(validate, GenerateBody, payload.json, services.settings)
    )
    inference = Inference(model, version, (), (), body.parameters or {}, payload.size)
    values = {"text_input": body.text_input, **(body.model_extra or {})}
    reply = await start_text(services, exchange_of(request), inference, values.items())
    start = heading(model, body.id)
    if events or (events is None and reply.streams):
        return EventStream(request, reply.generation, GenerateWriter(reply, start))
    return JsonReply(flat_outputs(start, await while_connected(request, reply.whole())))


class GenerateWriter(Writer):
    def __init__(self, reply: TextReply, start: Mapping[str, Any]) -> None:
        self._reply = reply
        self._start = start
        self._at_once = reply.streams is False

    def write(self, update: Update) -> bytes:
        return self._frame() if self._reply.add(update) and not self._at_once else b""

    async def end(self) -> bytes:
        return self._frame() if self._at_once else b""

    def error(self, error: ApiError) -> bytes:
        return frame(error_body(error))

    def _frame(self) -> bytes:
        return frame(flat_outputs(self._start, self._reply.take()))
