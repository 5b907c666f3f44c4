"""Starting Ray on this machine, or joining a cluster, and leaving nothing behind.

Two things that keep a local Ray to itself have no setting, so they reach into Ray's private modules.
Both raise an error, rather than pass in silence, if a release moves what they need.
"""

from __future__ import annotations

import ipaddress
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import psutil
import ray
from ray.exceptions import RayError

from openai_frontend.errors import StartupError

OBJECT_STORE_BYTES = 1 << 30  # It holds only large bodies on their way. Ray would take 30% of memory.
EXIT_SECONDS = 5.0


def without_api_server() -> Any:
    """Even with the dashboard and usage reports off, that process asks three clouds' metadata addresses."""
    return mock.patch("ray._private.node.Node.start_api_server")


def keep_replica_on_loopback() -> None:
    """Once its constructor returns, a replica opens a port that unpickles requests, on every interface."""
    from ray.serve._private import replica

    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call, unused-ignore]
    with suppress(ValueError):  # a host's name
        if ipaddress.ip_address(host).is_loopback:
            module: Any = replica
            add_port, address = module.add_port_to_grpc_server, f"[{host}]:0" if ":" in host else f"{host}:0"
            module.add_port_to_grpc_server = lambda server, _: add_port(server, address)


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    before = set(psutil.Process().children(recursive=True))
    try:
        _connect(address)
        yield
    finally:
        started = set(psutil.Process().children(recursive=True)) - before
        ray.shutdown()
        for process in psutil.wait_procs(started, EXIT_SECONDS)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _connect(address: str | None) -> None:
    options: dict[str, Any] = {"namespace": "serve", "logging_level": logging.WARNING}
    if address is None:
        try:
            with without_api_server():
                ray.init("local", include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, **options)
        except Exception as error:  # Ray raises the base class when a busy machine starts it too slowly.
            raise StartupError(f"Ray could not start on this machine: {_first_line(error)}") from error
        return
    try:
        ray.init(address, **options)
    except (ConnectionError, RuntimeError, ValueError, RayError) as error:
        raise StartupError(f"--ray-address: cannot join {address} from here. {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
