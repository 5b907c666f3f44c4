"""What stands around a gRPC request, as the gateway does around an HTTP one."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc

from openai_frontend.api.http.body import PARSING_COST
from openai_frontend.api.kserve.grpc_parsing import parse
from openai_frontend.api.services import Services
from openai_frontend.errors import ApiError, as_api_error
from openai_frontend.operations.exchange import Exchange

SERVICE = "inference.GRPCInferenceService"
MAX_DETAIL_BYTES = (
    2000  # Details travel escaped in a header, and clients drop a call whose headers are large.
)
CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class Call:
    """One gRPC call. It carries one request, or on a stream many, each with an exchange of its own."""

    def __init__(self, services: Services, method: str, context: Any) -> None:
        self.services = services
        self.context = context
        self._path = f"/{SERVICE}/{method}"
        metadata = context.invocation_metadata() or ()
        self._headers = {name: value for name, value in metadata if isinstance(value, str)}

    @contextmanager
    def exchange(self) -> Iterator[Exchange]:
        """A failure in the block ends the block, and is left in the exchange's `error`."""
        operations = self.services.operations
        exchange = operations.begin("POST", self._path, self._headers)
        try:
            yield exchange
            exchange.status = 200
        except asyncio.CancelledError:
            exchange.cancelled = True
            raise
        except Exception as failure:
            exchange.error = as_api_error(failure)
            exchange.status = exchange.error.status
        finally:
            operations.end(exchange)

    async def parse(self, kind: str, raw: bytes) -> Any:
        work = partial(parse, kind, raw, self.services.settings.max_json_values)
        return await self.services.pipeline.workers.run(len(raw) // PARSING_COST, work)

    async def finish(self, exchange: Exchange) -> None:
        """Give the call the headers that HTTP would have, as trailers, and the exchange's error if any."""
        error = exchange.error
        headers = self.services.operations.response_headers(exchange) | (error.headers if error else {})
        trailers = tuple((name, value) for name, value in headers.items() if name != "connection")
        if error:
            details = error.message.encode()[:MAX_DETAIL_BYTES].decode(errors="ignore")
            await self.context.abort(_code(error), details, trailers)
        self.context.set_trailing_metadata(trailers)


def _code(error: ApiError) -> Any:
    if error.code == "unknown_url":
        return grpc.StatusCode.UNIMPLEMENTED
    return CODES.get(error.status, grpc.StatusCode.INTERNAL)
