"""ModelStreamInfer: many requests on one call, answered as they go, with errors inside the stream."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

import grpc

from openai_frontend.api.kserve.grpc_calls import GrpcCall
from openai_frontend.api.kserve.grpc_messages import read_inference, stream_response
from openai_frontend.api.kserve.inference import infer
from openai_frontend.api.kserve.types import MAX_ID_LENGTH, OutputTensor

MAX_RUNNING = 256  # requests of one stream; the next is not read until one has ended


class InferenceStream:
    def __init__(self, call: GrpcCall) -> None:
        self._call = call
        self._writing = asyncio.Lock()  # gRPC allows one write at a time
        self._running: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Until the client has sent its last request and had every answer. Cancelling aborts them all."""
        call = self._call
        running = self._running
        with call.exchange() as opening:
            call.services.operations.authenticate(opening, "inference")
            # Each request on the stream has an exchange of its own, so an idle stream holds up no drain.
            opening.unrecorded = True
        await call.finish(opening)
        try:
            while (raw := await call.context.read()) is not grpc.aio.EOF:
                task = asyncio.create_task(self._answer(raw))
                running.add(task)
                task.add_done_callback(running.discard)
                while len(running) >= MAX_RUNNING:
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            if running:
                await asyncio.wait(running)
        finally:
            for task in running:
                task.cancel()

    async def _answer(self, raw: bytes) -> None:
        call = self._call
        services = call.services
        model = request_id = ""

        async def send(outputs: Sequence[OutputTensor], final: bool = False, error: str = "") -> None:
            await self._write(stream_response(model, request_id, outputs, final, error))

        with call.exchange() as exchange:
            services.operations.authenticate(exchange, "inference")
            message = await call.parse("ModelInferRequest", raw, exchange)
            model = message.model_name[:MAX_ID_LENGTH]
            request_id = message.id[:MAX_ID_LENGTH]
            request = read_inference(message)
            outputs = await infer(services, exchange, request, send)
            if request.parameters.get("triton_enable_empty_final_response"):
                await send(outputs)
                outputs = []
            await send(outputs, final=True)
        if exchange.error:
            await send([], final=True, error=exchange.error.message)

    async def _write(self, raw: bytes) -> None:
        async with self._writing:
            try:
                await self._call.context.write(raw)
            except (grpc.aio.BaseError, asyncio.InvalidStateError):  # The call has ended.
                raise asyncio.CancelledError from None
