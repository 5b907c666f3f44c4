"""Carries a child's log to its parent, which writes it out in the server's own format.

The child's standard error is a pipe to the parent. A log record crosses it as one line: `_RECORD_MARK`, then
JSON. Any other line comes from a library that writes to standard error by itself, such as a C++ runtime.
"""

from __future__ import annotations

import json
import logging
from functools import partial
from typing import IO

from engine.library_logs import capture_library_logs, hide_progress_bars
from engine.log_writer import LogWriter

_STDERR = 2
_RECORD_MARK = "\x1e"  # ASCII's record separator
MAX_MESSAGE_LENGTH = 64 << 10  # characters; the middle of a longer message is left out
MAX_LINE_BYTES = 1 << 20  # room for the longest message after JSON's escapes; longer output is split


def send_logs_to_parent(level: int) -> None:
    """In the child: the engine logs from `level` up, and libraries log only warnings and errors."""
    handler = LogWriter(_STDERR)
    handler.setFormatter(_RecordFormat())
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("engine").setLevel(level)
    capture_library_logs()
    hide_progress_bars()


def relay_logs(stderr: IO[bytes], model: str) -> None:
    """In the parent: log what the child of `model` writes. Blocks until it and its workers have ended."""
    with stderr:
        for data in iter(partial(stderr.readline, MAX_LINE_BYTES), b""):
            # A record may follow other output that had not ended its line.
            output, _, record = data.decode(errors="replace").partition(_RECORD_MARK)
            _relay_output(output, model)
            if record:
                _relay_record(record, model)


class _RecordFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)  # with any traceback
        if len(message) > MAX_MESSAGE_LENGTH:
            half = MAX_MESSAGE_LENGTH // 2
            message = f"{message[:half]} [...] {message[-half:]}"
        return _RECORD_MARK + json.dumps([record.name, record.levelno, message])


def _relay_record(line: str, model: str) -> None:
    try:
        name, level, message = json.loads(line)
        logger = logging.getLogger(name)
        level = int(level)
    except (ValueError, TypeError):  # another writer's output landed in the middle of a long record
        _relay_output(line, model)
    else:
        _log(logger, level, f"{model}: {message}")


def _relay_output(output: str, model: str) -> None:
    # A progress bar redraws its line after each carriage return. Only its last state is logged.
    text = output.rstrip().rpartition("\r")[2]
    if text:
        _log(logging.getLogger("stderr"), logging.WARNING, f"{model}: {text}")


def _log(logger: logging.Logger, level: int, message: str) -> None:
    """Logs at any log level: the child has filtered its records, and other output may explain a crash."""
    logger.handle(logger.makeRecord(logger.name, level, "", 0, message, (), None))
