"""The gRPC listener. gRPC itself is imported only when one starts."""

from __future__ import annotations

import errno
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from engine.errors import StartupError, missing_extra
from openai_frontend.api.services import Services
from openai_frontend.settings import Settings

FLAG = "--kserve-grpc-port"
STOP_SECONDS = 1.0  # for the last errors to be sent; the drain came before
PING_SECONDS = 60  # between pings to a client that has open calls, and for its answer
MAX_CALLS = 8192  # open at once; gRPC refuses further ones with RESOURCE_EXHAUSTED
LARGEST_OPTION = 2**31 - 1


def check_grpc(settings: Settings) -> None:
    """Find, before a model loads, what would keep the listener from starting."""
    if find_spec("grpc") is None or find_spec("tritonclient") is None:
        raise missing_extra("--enable-kserve-frontends needs tritonclient's gRPC part, which", "kserve")
    port = settings.kserve_grpc_port
    if port and port in (settings.port, settings.metrics_port, settings.kserve_http_port):
        raise StartupError(f"Port {port} is given to two listeners. Choose another with {FLAG}.")
    try:  # gRPC cannot take over a socket, and does not say why it could not bind one.
        family, _, _, _, address = socket.getaddrinfo(settings.host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            problem = f"Port {port} is in use. Stop what listens there, or choose another with {FLAG}."
        else:
            problem = f"Cannot listen on {settings.host} port {port}: {error}. Check --host and {FLAG}."
        raise StartupError(problem) from error


@asynccontextmanager
async def grpc_server(services: Services) -> AsyncIterator[str]:
    """Serve gRPC during the block, which is given the address as host:port."""
    settings = services.settings
    check_grpc(settings)
    import grpc

    from openai_frontend.api.kserve.grpc_service import InferenceService

    options = {
        "grpc.so_reuseport": 0,  # or a second server would silently share the port
        "grpc.max_receive_message_length": settings.max_body_bytes,
        "grpc.max_connection_idle_ms": settings.keep_alive_timeout * 1000,
        "grpc.keepalive_time_ms": PING_SECONDS * 1000,
        "grpc.keepalive_timeout_ms": PING_SECONDS * 1000,
    }
    server = grpc.aio.server(
        handlers=[InferenceService(services).handler()],
        maximum_concurrent_rpcs=MAX_CALLS,
        options=[(name, min(value, LARGEST_OPTION)) for name, value in options.items()],
    )
    address = _address(settings.host, settings.kserve_grpc_port)
    try:
        if settings.ssl_certfile:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([_key_and_chain(settings)]))
        else:
            port = server.add_insecure_port(address)
    except (RuntimeError, OSError) as error:
        raise StartupError(
            f"Cannot serve gRPC on {address}. Check --host, {FLAG} and any TLS certificate."
        ) from error
    await server.start()
    try:
        yield _address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host), port)
    finally:
        await server.stop(STOP_SECONDS)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _key_and_chain(settings: Settings) -> tuple[bytes, bytes]:
    """One file may hold both."""
    chain = Path(settings.ssl_certfile or "").read_bytes()
    return Path(settings.ssl_keyfile).read_bytes() if settings.ssl_keyfile else chain, chain
