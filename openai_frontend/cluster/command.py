"""The life of `serve --ray`: deploy the models, be their ingress, drain, and take them down.

The ingress is this process, on our own listener. That saves a hop through Ray's proxy, and keeps TLS, the
limits on headers and the drain as they are on one machine.
"""

from __future__ import annotations

import asyncio
import gc
import logging
import re
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any

import ray
import uvloop
from ray import serve
from starlette.applications import Starlette
from starlette.routing import Route

from openai_frontend.cluster.application import QUIET, RayReplicas, cluster_placements, model_application
from openai_frontend.cluster.ingress import Ingress
from openai_frontend.cluster.placement import Placement, warn_of_what_is_not_shared
from openai_frontend.cluster.runtime import connected
from openai_frontend.errors import StartupError
from openai_frontend.listeners import Listener, bind, check_certificate
from openai_frontend.server import warn_if_exposed
from openai_frontend.settings import Settings

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25


def run(settings: Settings) -> int:
    check_certificate(settings)
    ports = {"--port": settings.port, "--metrics-port": settings.metrics_port}
    sockets = {flag: bind(settings.host, port, flag) for flag, port in ports.items() if port is not None}
    warn_of_what_is_not_shared(settings, one_machine=not settings.ray_address)
    # The same command after a crash takes over the replicas that were left, instead of adding to them.
    prefix = f"openai-frontend-{socket.gethostname()}-{sockets['--port'].getsockname()[1]}"
    try:
        with connected(settings.ray_address):
            placements = cluster_placements(settings)
            if not settings.ray_address:
                _check_gpus(placements)
            with _deployed(placements, prefix, bool(settings.ray_address)) as handles:
                uvloop.run(Command(settings, sockets, handles).run())
    except SystemExit as stop:  # Ray's handler, for a SIGTERM before ours is set or after it is gone
        if stop.code != signal.SIGTERM:
            raise
    return 0


def _check_gpus(placements: Sequence[Placement]) -> None:
    """Ray would wait for ever for another machine."""
    wanted = sum(placement.gpus * placement.replicas for placement in placements)
    if wanted > (present := ray.cluster_resources().get("GPU", 0)):
        raise StartupError(
            f"The replicas need {wanted} GPUs, and this machine has {present:g}. "
            "Lower --replicas, or join a cluster with --ray-address."
        )


@contextmanager
def _deployed(placements: Sequence[Placement], prefix: str, joined: bool) -> Iterator[list[Any]]:
    """An application for each model, with no route: Ray's proxies must not offer a way round the ingress."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    was_running = any(actor["name"] == "SERVE_CONTROLLER_ACTOR" for actor in ray.util.list_named_actors(True))
    if not was_running:
        serve.start(proxy_location="Disabled", logging_config=QUIET)
    targets = [serve.RunTarget(model_application(p), f"{prefix}-{p.name}", None) for p in placements]
    try:
        yield serve.run_many(targets, wait_for_applications_running=False)
    finally:
        for target in targets:
            serve.delete(target.name)
        if joined and not was_running and not serve.status().applications:
            serve.shutdown()  # type: ignore[no-untyped-call, unused-ignore]


class Command:
    def __init__(self, settings: Settings, sockets: dict[str, socket.socket], handles: Sequence[Any]) -> None:
        self._settings = settings
        self._sockets = sockets
        self._handles = handles
        self._ingress = Ingress(settings, [RayReplicas(handle) for handle in handles], "ingress")
        self._stop = asyncio.Event()
        self._hurry = False

    def stop(self) -> None:
        """Begin to drain. A second call ends the drain."""
        self._hurry = self._stop.is_set()
        self._stop.set()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stop)
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._ingress.opened())
            await self._wait_for_replicas()
            if self._stop.is_set():
                return
            urls = await self._listen(stack)
            gc.collect()
            gc.freeze()
            warn_if_exposed(self._settings)
            print(await self._banner(urls), flush=True)
            await self._stop.wait()
            await self._drain()

    async def _wait_for_replicas(self) -> None:
        while not self._stop.is_set() and not await self._ingress.ready():
            applications = (await asyncio.to_thread(serve.status)).applications
            for handle in self._handles:
                deployment = applications[handle.app_name].deployments.get(handle.deployment_name)
                if deployment and deployment.status == "DEPLOY_FAILED":
                    ours = re.search(r"StartupError: (.*)", deployment.message)
                    raise StartupError(ours[1] if ours else deployment.message)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stop.wait(), POLL_SECONDS)

    async def _listen(self, stack: AsyncExitStack) -> dict[str, str]:
        settings, ingress = self._settings, self._ingress
        root_path = settings.root_path.rstrip("/")
        listeners = {"api": Listener(ingress.app, self._sockets["--port"], settings, root_path=root_path)}
        if bound := self._sockets.get("--metrics-port"):
            metrics = Starlette(routes=[Route("/metrics", ingress.metrics)])
            listeners["metrics"] = Listener(metrics, bound, settings)
        return {name: (await stack.enter_async_context(listener)).url for name, listener in listeners.items()}

    async def _banner(self, urls: dict[str, str]) -> str:
        lines = ["", f"Ready at {urls['api']}/v1 (playground: {urls['api']}/)"]
        lines += [f"  {name}: {url}" for name, url in urls.items() if name != "api"]
        for model in self._settings.models:
            served = await self._ingress.describe(model.names[0])
            lines.append(
                f"  {served.id}: {served.engine} engine, context of {served.max_model_len} tokens, "
                f"replicas on Ray: {model.replicas or 1}"
            )
        return "\n".join([*lines, ""])

    async def _drain(self) -> None:
        services, timeout = self._ingress.services, self._settings.shutdown_timeout
        services.pipeline.draining = True
        operations, deadline = services.operations, time.monotonic() + timeout
        logger.info("Stopping: %d requests have %g seconds to finish", operations.open_exchanges, timeout)
        while operations.open_exchanges and time.monotonic() < deadline and not self._hurry:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._ingress.end_requests()
