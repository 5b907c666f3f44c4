"""A log handler that never waits for its reader, so that a full pipe cannot freeze the process.

The standard library's `QueueHandler` and `QueueListener` would do the same job, but they wake a thread for
every line. That makes a request's log line cost about 1.6 times the CPU of writing it directly.
"""

from __future__ import annotations

import logging
import os
import select
import threading
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress

from engine.threads import in_daemon_thread

MAX_BACKLOG = 4 << 20  # bytes that wait for the reader; later lines are dropped and counted
FLUSH_SECONDS = 2.0  # the longest that `flush`, and so the process's exit, waits for the reader


class LogWriter(logging.Handler):
    """Writes each line at once while the file has room, and from a thread while the reader is behind."""

    def __init__(self, descriptor: int, max_backlog: int = MAX_BACKLOG) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._room = _poll_for_room(descriptor)
        self._max_backlog = max_backlog
        # Guards the fields below. The handler's own lock would not do: `logging` holds it during `flush`.
        self._guard = threading.RLock()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._dropped = 0
        self._catching_up: Future[None] | None = None  # set while a thread writes the backlog

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except Exception:
            self.handleError(record)
        else:
            self.write_line(line)

    def write_line(self, line: str) -> None:
        """Write a line that is formatted already. Any thread may call this."""
        data = _encoded(line)
        with self._guard:
            if self._catching_up is None:
                data = self._write_what_fits(data)
                if not data:
                    return
                self._catching_up = in_daemon_thread(self._catch_up, "log")
            if self._backlog_bytes > self._max_backlog:
                self._dropped += 1
            else:
                self._backlog.append(data)
                self._backlog_bytes += len(data)

    def flush(self) -> None:
        catching_up = self._catching_up
        if catching_up is not None:
            wait([catching_up], FLUSH_SECONDS)

    def _write_what_fits(self, data: bytes) -> bytes:
        """Returns the bytes that did not fit. A pipe that has room takes PIPE_BUF bytes without blocking."""
        try:
            while data and self._room.poll(0):
                written = os.write(self._descriptor, data[: select.PIPE_BUF])
                data = data[written:]
        except BlockingIOError:
            pass
        except OSError:  # The reader has gone or the disk is full, and there is nowhere to say so.
            return b""
        return data

    def _catch_up(self) -> None:
        room = _poll_for_room(self._descriptor)  # two threads cannot share one poll object
        for data in iter(self._next_line, None):
            with suppress(OSError):
                while data and room.poll():
                    with suppress(BlockingIOError):
                        written = os.write(self._descriptor, data)
                        data = data[written:]

    def _next_line(self) -> bytes | None:
        """The next line of the backlog. None once the reader has caught up: lines then go out directly."""
        with self._guard:
            if self._backlog:
                data = self._backlog.popleft()
                self._backlog_bytes -= len(data)
                return data
            if self._dropped:
                message = f"Dropped {self._dropped} log lines, because nothing was reading them."
                self._dropped = 0
                record = logging.LogRecord(__name__, logging.WARNING, "", 0, message, (), None)
                return _encoded(self.format(record))
            self._catching_up = None
            return None


def _encoded(line: str) -> bytes:
    return (line + "\n").encode(errors="backslashreplace")


def _poll_for_room(descriptor: int) -> select.poll:
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return poll
