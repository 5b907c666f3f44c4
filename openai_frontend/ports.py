"""Claiming a TCP port, and naming it in errors and in URLs. The HTTP and gRPC listeners share this."""

from __future__ import annotations

import errno
import socket

from openai_frontend.errors import StartupError

BACKLOG = 4096  # connections that may wait to be accepted
STALLED_PEER_SECONDS = 60  # The kernel resets a connection whose peer takes no data for this long.
LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Port:
    """A bound socket that does not listen yet.

    Ports are claimed before the models load, so that a busy one fails the start at once.
    """

    def __init__(self, host: str, number: int, flag: str) -> None:
        """A `number` of 0 takes any free port. `flag` is the option that chose it, for error messages."""
        self.host = host
        self.number = number
        self._flag = flag
        try:
            self.socket = _bound_socket(host, number)
        except (OSError, UnicodeError) as error:
            raise self._cannot_listen(error) from error
        self.host, self.number = self.socket.getsockname()[:2]

    def listen(self) -> None:
        try:
            self.socket.listen(BACKLOG)
        except OSError as error:  # Another socket began to listen on the port since we bound it.
            raise self._cannot_listen(error) from error

    def close(self) -> None:
        self.socket.close()

    def _cannot_listen(self, error: Exception) -> StartupError:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            return StartupError(
                f"Port {self.number} is in use. Stop what listens there, or choose another with {self._flag}."
            )
        return StartupError(
            f"Cannot listen on {self.host} port {self.number}: {error}. Check --host and {self._flag}."
        )


def host_and_port(host: str, port: int) -> str:
    """`host:port`, with an IPv6 address in brackets."""
    if ":" in host:
        return f"[{host}]:{port}"
    return f"{host}:{port}"


def client_address(host: str, port: int) -> str:
    """Where a client on this machine reaches a listener. A wildcard host becomes the loopback address."""
    return host_and_port(LOOPBACK_OF_WILDCARD.get(host, host), port)


def _bound_socket(host: str, port: int) -> socket.socket:
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    bound = socket.socket(family, kind, protocol)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_PEER_SECONDS * 1000)
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound
