"""Whether OpenTelemetry's standard variables ask for traces. Its libraries load only if they do."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from engine.errors import StartupError, missing_extra

if TYPE_CHECKING:
    from openai_frontend.operations.spans import Spans

DEFAULT_PROTOCOL = "http/protobuf"
PROTOCOLS = (DEFAULT_PROTOCOL, "grpc")


def start_tracing() -> Spans | None:
    """The span recorder, or None if the variables do not ask for traces."""
    exporters = {name.strip() for name in _variable("OTEL_TRACES_EXPORTER").lower().split(",")}
    exporters.discard("")
    if _variable("OTEL_SDK_DISABLED").lower() == "true" or "none" in exporters:
        return None
    if not exporters and not _otlp_option("ENDPOINT"):
        return None
    if exporters - {"otlp"}:
        raise StartupError("OTEL_TRACES_EXPORTER must be otlp or none.")

    protocol = _otlp_option("PROTOCOL") or DEFAULT_PROTOCOL
    if protocol not in PROTOCOLS:
        raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(PROTOCOLS)}, not {protocol!r}.")
    try:
        from openai_frontend.operations.spans import Spans, otlp_exporter

        return Spans(otlp_exporter(protocol))
    except ImportError as error:
        raise missing_extra("The OTEL_ variables ask for traces, but OpenTelemetry", "tracing") from error
    except ValueError as error:
        raise StartupError(f"An OTEL_ variable is wrong: {error}") from error


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp_option(name: str) -> str:
    """The variable for traces wins over the one for all signals."""
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")
