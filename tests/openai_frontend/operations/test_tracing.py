"""Traces, as a receiver built on OTLP's official protobuf definitions gets them."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from engine.errors import StartupError
from openai_frontend.operations.tracing import start_tracing
from tests.openai_frontend.operations.watching import SCRIPT, chat, open_stream, settled
from tests.support.redis_server import free_port
from tests.support.server import NAME, replay, replay_arguments, spawn

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(autouse=True)
def no_outside_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_"):
            monkeypatch.delenv(name)


@contextmanager
def http_receiver(exports):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
            exports.append(ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.05]).start()
        try:
            yield receiver.server_port
        finally:
            receiver.shutdown()


@contextmanager
def grpc_receiver(exports):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    receiver = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), receiver)
    port = receiver.add_insecure_port("127.0.0.1:0")
    receiver.start()
    try:
        yield port
    finally:
        receiver.stop(None).wait()


def plain(value):
    kind = value.WhichOneof("value")
    return (
        [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )


def attributes(owner):
    return {pair.key: plain(pair.value) for pair in owner.attributes}


def spans_of(exports):
    return [
        span for e in exports for r in e.resource_spans for scope in r.scope_spans for span in scope.spans
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "receiver"), [("http/protobuf", http_receiver), ("grpc", grpc_receiver)]
)
def test_spans_arrive_by_the_time_the_server_has_closed(protocol, receiver, monkeypatch):
    exports = []
    with receiver(exports) as port:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
        with replay(SCRIPT, "--replay-step-ms", 2) as server:
            headers = {"x-request-id": "good", "traceparent": f"00-{TRACE}-{PARENT}-01"}
            usage = chat(server, headers, "hello secret", temperature=0.5, max_tokens=9).json()["usage"]
            chat(server, {"x-request-id": "unsampled", "traceparent": f"00-{TRACE}-{PARENT}-00"})
            chat(
                server,
                {"x-request-id": "broken", "traceparent": "nonsense"},
                "break",
                stream=True,
                max_tokens=1e30,
            )
            chat(server, {"x-request-id": "unknown"}, model="secret")
            with open_stream(server, {"x-request-id": "left"}):
                server.http.get("/health")
                server.http.get("/metrics")
            settled(server)
    assert attributes(exports[0].resource_spans[0].resource)["service.name"] == "openai-frontend"
    assert "secret" not in str(exports)
    spans = spans_of(exports)
    roots = {attributes(s)["openai_frontend.request_id"]: s for s in spans if s.kind == s.SPAN_KIND_SERVER}
    assert set(roots) == {"good", "broken", "unknown", "left"} and len(spans) == 4 + 3 * 3

    assert attributes(roots["broken"])["gen_ai.request.max_tokens"] == 2**63 - 1

    good = roots["good"]
    assert (good.name, good.trace_id.hex(), good.parent_span_id.hex()) == (f"chat {NAME}", TRACE, PARENT)
    assert {key: value for key, value in attributes(good).items() if key.startswith("gen_ai.")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "replay",
        "gen_ai.request.model": NAME,
        "gen_ai.response.model": NAME,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 1.0,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "gen_ai.response.finish_reasons": ["stop"],
    }
    phases = [span for span in spans if span.parent_span_id == good.span_id]
    assert [span.name for span in phases] == ["queue", "prefill", "decode"]
    edges = [edge for span in phases for edge in (span.start_time_unix_nano, span.end_time_unix_nano)]
    edges = [good.start_time_unix_nano, *edges, good.end_time_unix_nano]
    assert edges == sorted(edges)

    failed = {name for name, span in roots.items() if span.status.code == span.status.STATUS_CODE_ERROR}
    assert failed == {"broken"} and not roots["broken"].parent_span_id
    assert attributes(roots["broken"])["error.type"] == "engine_error"
    assert attributes(roots["unknown"])["error.type"] == "model_not_found"
    assert {name for name, span in roots.items() if attributes(span)["openai_frontend.cancelled"]} == {"left"}
    assert [event.name for event in roots["left"].events] == ["cancelled"]


@pytest.mark.parametrize("switch", [{"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_tracing_is_off_unless_asked_for(monkeypatch, switch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "named")
    assert start_tracing() is None
    for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}", **switch}.items():
        monkeypatch.setenv(name, value)
    assert start_tracing() is None


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, r'pip install "\.\[tracing\]"'),
        ({"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "http/protobuf or grpc"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "otlp or none"),
    ],
)
def test_what_cannot_be_done_stops_the_start(monkeypatch, variables, message):
    monkeypatch.delitem(sys.modules, "openai_frontend.operations.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{free_port()}/v1/traces")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=message):
        start_tracing()


@pytest.mark.slow
def test_a_global_provider_adds_no_spans_of_fastapis(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from opentelemetry import trace\n"
        "from opentelemetry.sdk.trace import TracerProvider, export\n"
        "trace.set_tracer_provider(provider := TracerProvider())\n"
        "provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))\n"
        "trace.get_tracer('library').start_span('a library').end()\n"
    )
    exports = []
    with http_receiver(exports) as port:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "PYTHONPATH": str(tmp_path)}
        with spawn(*replay_arguments(tmp_path, SCRIPT), env=env) as process:
            process.clients.chat("hello", stream=True)
            process.process.terminate()
            assert process.process.wait(60) == 0
            assert "a library" in process.log and "SpanKind.SERVER" not in process.log
    assert len(spans_of(exports)) == 4


@pytest.mark.slow
def test_a_receiver_that_is_down_harms_neither_requests_nor_the_exit(tmp_path):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}", "OTEL_BSP_SCHEDULE_DELAY": "10"}
    env |= {"OTEL_EXPORTER_OTLP_TIMEOUT": "600000"}
    with spawn(*replay_arguments(tmp_path, SCRIPT), env=env) as process:
        assert {process.clients.chat("hello").status_code for _ in range(20)} == {200}
        process.process.terminate()
        assert process.process.wait(60) == 0
