"""HTTP listeners: uvicorn on sockets that we bind, and without its signal handling."""

from __future__ import annotations

import asyncio
import errno
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from openai_frontend.api.http.streaming import DIRECT_OUTPUT
from openai_frontend.errors import StartupError
from openai_frontend.settings.server import HttpSettings

BACKLOG = 4096
STALLED_PEER_SECONDS = 60  # the kernel resets a connection whose peer takes no data for this long
MAX_HEADER_BYTES = 128 << 10
MAX_PIPELINED = 64  # requests that one connection may have sent ahead of their answers


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Claim a port before the model loads, so that a busy one fails at once. Nothing listens on it yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_PEER_SECONDS * 1000)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(error, host, port, flag) from error
    return listener


def _cannot_listen(error: Exception, host: str, port: int, flag: str) -> StartupError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return StartupError(f"Port {port} is in use. Stop what listens there, or choose another with {flag}.")
    return StartupError(f"Cannot listen on {host} port {port}: {error}. Check --host and {flag}.")


def check_certificate(settings: HttpSettings) -> None:
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile.")
    if settings.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        except OSError as error:
            raise StartupError(
                f"Cannot use the TLS certificate: {error}. "
                "Give --ssl-certfile and --ssl-keyfile as unencrypted PEM."
            ) from error


class DirectOutput:
    """Writes a streamed body straight to its connection, as uvicorn's `send` would, but with no task."""

    __slots__ = ("_cycle",)

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle

    def can_write(self) -> bool:
        cycle = self._cycle
        if cycle.disconnected or cycle.flow.write_paused or cycle.transport.is_closing():
            return False
        return bool(cycle.chunked_encoding)

    def write(self, frames: bytes) -> None:
        self._cycle.transport.write(b"%x\r\n%b\r\n" % (len(frames), frames))


class BoundedProtocol(HttpToolsProtocol):
    """Mends gaps in uvicorn's fast protocol.

    It waits for a request's headers for ever, keeps headers and trailers whatever their size, and of
    pipelined requests it tells only the newest that the client has gone.
    """

    _bytes_of_no_body = 0  # received since the last piece of a body, or the last end of a request
    _header_deadline: asyncio.TimerHandle | None = None
    _cycles: Sequence[RequestResponseCycle] = ()  # the requests that await their answers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # A balancer may open connections ahead of need, so a silent one counts as idle.
        self._await_headers(self.timeout_keep_alive)

    def data_received(self, data: bytes) -> None:
        self._bytes_of_no_body += len(data)
        super().data_received(data)
        if self._bytes_of_no_body > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")
        elif self._header_deadline is None and all(cycle.response_complete for cycle in self._cycles):
            self._await_headers(self.timeout_keep_alive)  # These bytes stopped uvicorn's own idle timer.

    def on_headers_complete(self) -> None:
        self._stop_deadline()
        if self.transport.is_closing():
            return
        super().on_headers_complete()
        self.scope.setdefault("extensions", {})[DIRECT_OUTPUT] = {"output": DirectOutput(self.cycle)}
        self._cycles = [c for c in (*self._cycles, self.cycle) if c and not c.response_complete]
        if len(self._cycles) > MAX_PIPELINED:
            self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._bytes_of_no_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_of_no_body = 0
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_deadline()
        for cycle in self._cycles:
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        super().connection_lost(exc)

    def _await_headers(self, seconds: float) -> None:
        self._header_deadline = self.loop.call_later(seconds, self.transport.close)

    def _stop_deadline(self) -> None:
        if self._header_deadline:
            self._header_deadline.cancel()
            self._header_deadline = None


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, bound: socket.socket, settings: HttpSettings, **options: Any) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=BoundedProtocol,
                ws="none",
                lifespan="off",
                backlog=BACKLOG,
                timeout_keep_alive=settings.keep_alive_timeout,
                timeout_graceful_shutdown=2,  # for the last error events; the drain came before
                ssl_certfile=settings.ssl_certfile,
                ssl_keyfile=settings.ssl_keyfile,
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                **options,
            )
        )
        self._bound = bound
        self._task: asyncio.Task[None] | None = None
        host, port = bound.getsockname()[:2]
        scheme = "https" if settings.ssl_certfile else "http"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close its listener at a signal, and sse-starlette would cut every stream."""
        yield

    async def __aenter__(self) -> Listener:
        try:
            self._bound.listen(BACKLOG)
        except OSError as error:  # Somebody took the port while the model loaded.
            host, port = self._bound.getsockname()[:2]
            raise _cannot_listen(error, host, port, "--port") from error
        self._task = asyncio.create_task(self.serve([self._bound]))
        while not self.started and not self._task.done():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        if self._task.done():
            self._task.result()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.should_exit = True
        if self._task:
            with suppress(asyncio.CancelledError):
                await self._task
