"""The methods of KServe's gRPC service.

Each is registered as taking a stream of bytes, which is the same on the wire. That way a caller's key is
checked before its message is read, and a message that does not parse is refused like any other.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from openai_frontend.api.http.body import BODY_TIMEOUT
from openai_frontend.api.kserve import catalog
from openai_frontend.api.kserve.grpc_calls import SERVICE, GrpcCall
from openai_frontend.api.kserve.grpc_messages import read_inference, write_outputs
from openai_frontend.api.kserve.grpc_stream import InferenceStream
from openai_frontend.api.kserve.inference import infer
from openai_frontend.api.services import Services
from openai_frontend.errors import InvalidRequest, ModelNotFound, TimedOut, Unavailable
from openai_frontend.operations.access import Access
from openai_frontend.operations.exchange import Exchange

Method = Callable[[Any, Exchange], Awaitable[Any]]  # from a request message to its response
NOT_SERVED: tuple[Access, None] = ("other", None)


class InferenceService:
    def __init__(self, services: Services) -> None:
        self._services = services
        # Each method needs the same access as the HTTP route that does the same job.
        self._methods: dict[str, tuple[Access, Method]] = {
            "ServerLive": ("health", self._server_live),
            "ServerReady": ("health", self._server_ready),
            "ServerMetadata": ("other", self._server_metadata),
            "ModelReady": ("models", self._model_ready),
            "ModelMetadata": ("models", self._model_metadata),
            "ModelConfig": ("models", self._model_config),
            "ModelInfer": ("inference", self._infer),
            "RepositoryIndex": ("models", self._index),
            "RepositoryModelLoad": ("admin", self._load),
            "RepositoryModelUnload": ("admin", self._unload),
        }

    def handler(self) -> Any:
        handlers = {
            method.name: grpc.stream_unary_rpc_method_handler(partial(self._serve, method))
            for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._serve_stream)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def _serve(self, method: Any, _: object, context: Any) -> bytes:
        call = GrpcCall(self._services, method.name, context)
        access, answer = self._methods.get(method.name, NOT_SERVED)
        with call.exchange() as exchange:
            self._services.operations.authenticate(exchange, access)
            if answer is None:
                raise catalog.missing_extension(method.name)
            message = None
            # A health check needs no key, and its message has no fields, so the message is never read.
            if access != "health":
                message = await call.parse(method.input_type.name, await _read_one(context), exchange)
            response: bytes = (await answer(message, exchange)).SerializeToString()
        await call.finish(exchange)  # which raises if the request failed
        return response

    async def _serve_stream(self, _: object, context: Any) -> None:
        await InferenceStream(GrpcCall(self._services, "ModelStreamInfer", context)).serve()

    async def _server_live(self, message: None, exchange: Exchange) -> Any:
        return service_pb2.ServerLiveResponse(live=self._services.alive)

    async def _server_ready(self, message: None, exchange: Exchange) -> Any:
        return service_pb2.ServerReadyResponse(ready=self._services.ready)

    async def _server_metadata(self, message: Any, exchange: Exchange) -> Any:
        return service_pb2.ServerMetadataResponse(**catalog.server_metadata())

    async def _model_ready(self, message: Any, exchange: Exchange) -> Any:
        try:
            catalog.check_model_ready(self._services, exchange, message.name, message.version)
        except (ModelNotFound, Unavailable):
            return service_pb2.ModelReadyResponse(ready=False)
        return service_pb2.ModelReadyResponse(ready=True)

    async def _model_metadata(self, message: Any, exchange: Exchange) -> Any:
        metadata = catalog.model_metadata(self._services, exchange, message.name, message.version)
        return service_pb2.ModelMetadataResponse(**metadata)

    async def _model_config(self, message: Any, exchange: Exchange) -> Any:
        config = catalog.model_config(self._services, exchange, message.name, message.version)
        return service_pb2.ModelConfigResponse(config=config)

    async def _infer(self, message: Any, exchange: Exchange) -> Any:
        request = read_inference(message)
        response = service_pb2.ModelInferResponse()
        write_outputs(response, request.model, message.id, await infer(self._services, exchange, request))
        return response

    async def _index(self, message: Any, exchange: Exchange) -> Any:
        models = catalog.repository_index(self._services, exchange, message.ready)
        return service_pb2.RepositoryIndexResponse(models=models)

    async def _load(self, message: Any, exchange: Exchange) -> Any:
        await catalog.load(self._services, exchange, message.model_name, message.parameters)
        return service_pb2.RepositoryModelLoadResponse()

    async def _unload(self, message: Any, exchange: Exchange) -> Any:
        await catalog.unload(self._services, exchange, message.model_name)
        return service_pb2.RepositoryModelUnloadResponse()


async def _read_one(context: Any) -> bytes:
    try:
        raw: bytes = await asyncio.wait_for(context.read(), BODY_TIMEOUT)
    except asyncio.TimeoutError:
        raise TimedOut(f"The message did not arrive within {BODY_TIMEOUT:g} seconds.") from None
    if raw is grpc.aio.EOF:
        raise InvalidRequest("The call had no message, or one over this server's size limit.")
    return raw
