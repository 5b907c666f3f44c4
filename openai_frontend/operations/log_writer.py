"""A log handler that never waits for its reader, so that a full pipe cannot freeze the server."""

from __future__ import annotations

import logging
import os
import select
import threading
from collections import deque
from contextlib import suppress

MAX_BACKLOG = 4 << 20  # bytes that wait for the reader; later lines are dropped and counted
EXIT_SECONDS = 2.0


class LogWriter(logging.Handler):
    """Lines go out at once while there is room, and through a thread only while the reader is behind."""

    def __init__(self, descriptor: int, max_backlog: int = MAX_BACKLOG) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._room = select.poll()
        self._room.register(descriptor, select.POLLOUT)
        self._max_backlog = max_backlog
        self._guard = threading.RLock()  # not the handler's own lock, which `logging` holds while it flushes
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._dropped = 0
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode(record)
        except Exception:
            self.handleError(record)
            return
        with self._guard:
            if self._backlog_bytes > self._max_backlog:
                self._dropped += 1
            elif rest := (line if self._thread else self._write_what_fits(line)):
                self._backlog.append(rest)
                self._backlog_bytes += len(rest)
                if self._thread is None:
                    self._thread = threading.Thread(target=self._catch_up, name="log", daemon=True)
                    self._thread.start()

    def flush(self) -> None:
        if thread := self._thread:
            thread.join(EXIT_SECONDS)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return (self.format(record) + "\n").encode(errors="backslashreplace")

    def _write_what_fits(self, data: bytes) -> bytes:
        """Gives the rest. A pipe that has room takes PIPE_BUF bytes without waiting."""
        try:
            while data and self._room.poll(0):
                data = data[os.write(self._descriptor, data[: select.PIPE_BUF]) :]
        except BlockingIOError:
            pass
        except OSError:  # The reader has gone or the disk is full, and there is nowhere to say so.
            return b""
        return data

    def _catch_up(self) -> None:
        room = select.poll()
        room.register(self._descriptor, select.POLLOUT)
        while data := self._next_line():
            with suppress(OSError):
                while data and room.poll():
                    with suppress(BlockingIOError):
                        data = data[os.write(self._descriptor, data) :]

    def _next_line(self) -> bytes:
        """Nothing once the reader has caught up, which ends the thread's turn."""
        with self._guard:
            if self._backlog:
                self._backlog_bytes -= len(self._backlog[0])
                return self._backlog.popleft()
            if dropped := self._dropped:
                self._dropped = 0
                message = f"Dropped {dropped} log lines, because nothing was reading them."
                return self._encode(logging.LogRecord(__name__, logging.WARNING, "", 0, message, (), None))
            self._thread = None
            return b""
