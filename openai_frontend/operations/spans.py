"""A request's spans, made from its timestamps once it has ended, so that no token pays for tracing."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from engine.threads import in_daemon_thread
from openai_frontend.operations.exchange import Exchange
from openai_frontend.release import version

SERVICE = "openai-frontend"
FLUSH_SECONDS = 5.0
# The largest integer that OTLP can carry. For a larger one, the exporter logs a traceback.
LARGEST_INTEGER = 2**63 - 1


def otlp_exporter(protocol: str) -> SpanExporter:
    """The exporter reads its endpoint, headers, certificates and timeout from the standard variables."""
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

    return HttpExporter()


class Spans:
    def __init__(self, exporter: SpanExporter) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": SERVICE, "service.version": version()}))
        # The provider stays private. Setting the global one would make FastAPI and other libraries trace too.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # The batch processor exports from a bounded queue, on a thread of its own.
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer(SERVICE, version())
        self._propagator = TraceContextTextMapPropagator()

    def record(self, exchange: Exchange, ended_at: float) -> None:
        clock_offset = time.time_ns() - time.monotonic_ns()

        def epoch_ns(monotonic_seconds: float) -> int:
            return int(monotonic_seconds * 1e9) + clock_offset

        name = exchange.method
        if exchange.operation and exchange.requested_model:
            name = f"{exchange.operation} {exchange.requested_model}"
        parent = self._propagator.extract(exchange.headers)
        span = self._tracer.start_span(
            name, parent, SpanKind.SERVER, start_time=epoch_ns(exchange.started_at)
        )
        if not span.is_recording():
            return
        span.set_attributes({key: value for key, value in _attributes(exchange) if value is not None})

        context = set_span_in_context(span)
        for phase, start, end in _phases(exchange, ended_at):
            child = self._tracer.start_span(phase, context, start_time=epoch_ns(start))
            child.end(epoch_ns(end))

        if exchange.cancelled:
            span.add_event("cancelled", timestamp=epoch_ns(ended_at))
        # By OpenTelemetry's conventions for HTTP, a 4xx does not mark the server's span as failed.
        if exchange.error and exchange.error.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end(epoch_ns(ended_at))

    async def close(self) -> None:
        """Send what is queued. A receiver that is down holds the exit up for FLUSH_SECONDS at most."""
        flushed = asyncio.wrap_future(in_daemon_thread(self._provider.shutdown, "flush-spans"))
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(flushed, FLUSH_SECONDS)


def _phases(exchange: Exchange, ended_at: float) -> Iterator[tuple[str, float, float]]:
    """The name, start and end of each phase that the request reached. The last one ends with the request."""
    if exchange.queued_at is not None:
        yield "queue", exchange.queued_at, exchange.admitted_at or ended_at
    if exchange.admitted_at is not None:
        yield "prefill", exchange.admitted_at, exchange.first_token_at or ended_at
        if exchange.first_token_at is not None:
            yield "decode", exchange.first_token_at, ended_at


def _attributes(exchange: Exchange) -> Iterator[tuple[str, Any]]:
    """The attributes of the request's span. The caller drops those whose value is None."""
    yield "http.request.method", exchange.method
    yield "url.path", exchange.printable_path
    yield "http.response.status_code", exchange.status
    yield "error.type", exchange.error_code
    yield "openai_frontend.request_id", exchange.request_id
    yield "openai_frontend.caller", exchange.caller.name
    yield "openai_frontend.cancelled", exchange.cancelled
    yield "openai_frontend.response_cache_hit", exchange.cache_hit
    if exchange.model is None or exchange.operation is None:
        return
    yield "gen_ai.operation.name", exchange.operation
    yield "gen_ai.provider.name", exchange.model.engine_kind
    yield "gen_ai.request.model", exchange.requested_model
    yield "gen_ai.response.model", exchange.model.name
    for name, value in exchange.parameters.items():
        yield f"gen_ai.request.{name}", min(value, LARGEST_INTEGER)
    yield "gen_ai.usage.input_tokens", exchange.prompt_tokens
    yield "gen_ai.usage.cache_read.input_tokens", exchange.cached_tokens
    yield "gen_ai.usage.output_tokens", exchange.completion_tokens
    yield "gen_ai.response.finish_reasons", exchange.finish_reasons or None
