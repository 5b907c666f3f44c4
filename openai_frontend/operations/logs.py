"""The server's log, as text or JSON, and the line that each request leaves in it."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

import orjson

from openai_frontend.operations.exchange import Exchange
from openai_frontend.operations.log_writer import LogWriter

logger = logging.getLogger("openai_frontend.requests")

STDERR = 2


def configure_logging(level: str, log_format: str) -> None:
    """Our packages log from `level` up. Libraries, uvicorn among them, log only warnings and errors."""
    handler = LogWriter(STDERR)
    handler.setFormatter(JsonFormat() if log_format == "json" else TextFormat())
    logging.basicConfig(
        level=max(logging.WARNING, getattr(logging, level.upper())), handlers=[handler], force=True
    )
    logging.captureWarnings(True)
    for package in ("openai_frontend", "engine"):
        logging.getLogger(package).setLevel(level.upper())


@dataclass(slots=True)
class RequestLine:
    """A log message that is words in text, and fields in JSON."""

    fields: dict[str, object]

    def __str__(self) -> str:
        return " ".join([f"{name}={value}" for name, value in self.fields.items()])


def log_request(exchange: Exchange, ended_at: float, level: int) -> None:
    """An error is logged by its code, because its message may quote the request."""
    if not logger.isEnabledFor(level):
        return
    fields: dict[str, object] = {
        "request_id": exchange.request_id,
        "method": exchange.method,
        "path": exchange.printable_path,
        "status": exchange.outcome,
        "caller": exchange.caller.name,
        "duration_ms": _millis(ended_at - exchange.started_at),
    }
    if exchange.model:
        fields["model"] = exchange.requested_model
        fields["prompt_tokens"] = exchange.prompt_tokens
        fields["cached_tokens"] = exchange.cached_tokens
        fields["completion_tokens"] = exchange.completion_tokens
    if exchange.queued_at is not None:
        fields["queue_ms"] = _millis((exchange.admitted_at or ended_at) - exchange.queued_at)
    if exchange.first_token_at is not None:
        fields["first_token_ms"] = _millis(exchange.first_token_at - exchange.started_at)
    if exchange.finish_reasons:
        fields["finish"] = ",".join(dict.fromkeys(exchange.finish_reasons))
    if exchange.error:
        fields["error"] = exchange.error_code
    # `logger.log` would also walk the stack to find its caller.
    logger.handle(logging.LogRecord(logger.name, level, "", 0, RequestLine(fields), (), None))


def _millis(seconds: float) -> int:
    return round(seconds * 1000)


class _Format(logging.Formatter):
    _second = (0, "")  # the last that was written out

    def timestamp(self, record: logging.LogRecord) -> str:
        second = int(record.created)
        if second != self._second[0]:
            self._second = (second, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)))
        return f"{self._second[1]}.{int(record.msecs):03}Z"

    def message(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        return f"{text}\n{self.formatException(record.exc_info)}" if record.exc_info else text


class TextFormat(_Format):
    """Only a record's first line starts at the margin, so no text inside one can pass for another."""

    def format(self, record: logging.LogRecord) -> str:
        text = self.message(record)
        if not text.isprintable():
            text = "\n  | ".join(_escaped(line) for line in text.rstrip("\n").split("\n"))
        return f"{self.timestamp(record)} {record.levelname} {text}"


class JsonFormat(_Format):
    def format(self, record: logging.LogRecord) -> str:
        head = {"time": self.timestamp(record), "level": record.levelname.lower(), "logger": record.name}
        if isinstance(record.msg, RequestLine):
            return orjson.dumps({**head, "message": "request", **record.msg.fields}).decode()
        message = "\n".join(_escaped(line) for line in self.message(record).split("\n"))
        return orjson.dumps({**head, "message": message}).decode()


def _escaped(line: str) -> str:
    """Without what a terminal would obey, what some readers take for a line's end, and half surrogates."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
