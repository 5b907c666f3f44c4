"""The socket between a parent and its child: pickles, each after its length."""

from __future__ import annotations

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

from engine.protocol import Report

_LENGTH = struct.Struct("!Q")

# Parent to child: jobs to start, by number, and the numbers of jobs to abort.
Orders = tuple[dict[int, Any], list[int]]
# Child to parent: (job, its output or an `EngineError`, whether the job is over), and the engine's state.
Results = tuple[list[tuple[int, Any, bool]], Report]


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def read_frame(connection: socket.socket) -> Any:
    """Block for one message, reading nothing past it."""
    (length,) = _LENGTH.unpack(_read_exactly(connection, _LENGTH.size))
    return pickle.loads(_read_exactly(connection, length))


def _read_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        if not (piece := connection.recv(count - len(data))):
            raise ConnectionResetError("the other process has gone")
        data += piece
    return data


class Channel(asyncio.Protocol):
    """Sends at most one message a loop turn, and asks for it only when the socket has room.

    So it buffers one message beyond the transport's 64 kB. Whatever else waits stays with its owner, where
    it is bounded by the live requests and their `max_tokens`.
    """

    def __init__(self, collect: Callable[[], object], receive: Callable[[Any], None]) -> None:
        self._collect = collect
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._wanted = self._paused = False
        self.lost: asyncio.Future[None] = self._loop.create_future()

    async def open(self, connection: socket.socket) -> None:
        """Use a copy of the socket, so that its owner can close the original from any thread."""
        await self._loop.create_connection(lambda: self, sock=connection.dup())

    def wake(self) -> None:
        """There is something to send."""
        if not self._wanted:
            self._wanted = True
            self._loop.call_soon(self._flush)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.lost.set_result(None)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._loop.call_soon(self._flush)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            self._receive(message)

    def _flush(self) -> None:
        if self._wanted and not self._paused and self._transport and not self._transport.is_closing():
            self._wanted = False
            self._transport.write(frame(self._collect()))
