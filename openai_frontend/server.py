"""The life of a server process: claim ports, load, serve, drain, exit."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import json
import logging
import os
import resource
import shlex
import signal
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress

import uvloop

from openai_frontend.api.kserve import check_grpc, grpc_server
from openai_frontend.api.services import Services
from openai_frontend.app import create_app, create_kserve_app, create_metrics_app
from openai_frontend.listeners import Listener, bind, check_certificate
from openai_frontend.models.served import GeneratingModel, ServedModel
from openai_frontend.settings import Settings

logger = logging.getLogger(__name__)

WATCH_SECONDS = 0.25
YOUNG_OBJECTS = 10_000  # between collections; at Python's 700, most of them are still in use
DEAD_SECONDS = 2.0  # how long health checks can see a dead engine before the process exits


class Server:
    def __init__(self, settings: Settings) -> None:
        """Claim the ports and load the models. Blocks."""
        check_certificate(settings)
        ports = {"--port": settings.port, "--metrics-port": settings.metrics_port}
        if settings.enable_kserve_frontends:
            check_grpc(settings)
            ports["--kserve-http-port"] = settings.kserve_http_port
        self._sockets = {
            flag: bind(settings.host, port, flag) for flag, port in ports.items() if port is not None
        }
        self.settings = settings
        self.services = Services.load(settings)
        self.urls: dict[str, str] = {}  # "api", and "metrics", "kserve" and "grpc" where they listen
        self._stop = asyncio.Event()
        self._hurry = False

    def stop(self) -> None:
        """Begin to drain. A second call ends the drain."""
        self._hurry = self._stop.is_set()
        self._stop.set()

    async def listen(self, stack: AsyncExitStack) -> None:
        """Start every listener. They stop, and the models are freed, when the stack closes."""
        settings, services = self.settings, self.services
        stack.push_async_callback(services.close)
        await services.open()
        app = create_app(services)
        listeners = {
            "api": Listener(app, self._sockets["--port"], settings, root_path=settings.root_path.rstrip("/"))
        }
        if bound := self._sockets.get("--metrics-port"):
            listeners["metrics"] = Listener(create_metrics_app(services), bound, settings)
        if bound := self._sockets.get("--kserve-http-port"):
            listeners["kserve"] = Listener(create_kserve_app(services), bound, settings)
            self.urls["grpc"] = await stack.enter_async_context(grpc_server(services))
        for name, listener in listeners.items():
            self.urls[name] = (await stack.enter_async_context(listener)).url

    async def serve_until_stopped(self) -> int:
        """Gives the exit status: 0 after a drain, 1 if an engine died that only a restart can bring back."""
        while self.services.alive and not self._stop.is_set():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stop.wait(), WATCH_SECONDS)
        alive = self.services.alive
        self.services.pipeline.draining = True
        if alive:
            await self._drain()
        else:
            logger.error("An engine has died. Exiting, so that the server can be restarted.")
            await asyncio.sleep(DEAD_SECONDS)
        await self.services.registry.close()  # which ends what still runs with an error event
        return 0 if alive else 1

    async def _drain(self) -> None:
        operations, clock = self.services.operations, asyncio.get_running_loop().time
        timeout = self.settings.shutdown_timeout
        logger.info("Stopping: %d requests have %g seconds to finish", operations.open_exchanges, timeout)
        deadline = clock() + timeout
        while operations.open_exchanges and clock() < deadline and not self._hurry:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def serve(settings: Settings) -> int:
    _allow_many_connections()
    # While the models load there is nothing to drain, and a constructor may never return to unwind.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    server = Server(settings)

    async def run() -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        async with AsyncExitStack() as stack:
            await server.listen(stack)
            # What was loaded lives for ever, and scanning it in a full collection would stall every stream.
            gc.collect()
            gc.freeze()
            gc.set_threshold(YOUNG_OBJECTS)
            warn_if_exposed(settings)
            print(banner(server), flush=True)
            return await server.serve_until_stopped()

    return uvloop.run(run())


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def warn_if_exposed(settings: Settings) -> None:
    try:
        local = ipaddress.ip_address(settings.host).is_loopback
    except ValueError:
        local = settings.host == "localhost"
    if not local and not settings.api_key and not settings.keys:
        logger.warning(
            "Listening on %s with no API key: whoever can reach it can use it. Set --api-key.", settings.host
        )


def banner(server: Server) -> str:
    url, models = server.urls["api"], server.services.registry.models()
    lines = ["", f"Ready at {url}/v1 (playground: {url}/)"]
    lines += [f"  {name}: {address}" for name, address in server.urls.items() if name != "api"]
    lines += [f"  {m.name}: {m.engine_kind} engine, context of {m.context_length} tokens" for m in models]
    if models:
        keyed = bool(server.settings.api_key or server.settings.keys)
        lines += ["", _curl(url, models[0], keyed)]
    return "\n".join([*lines, ""])


def _curl(url: str, model: ServedModel, keyed: bool) -> str:
    body: Mapping[str, object]
    if not isinstance(model, GeneratingModel):
        embeds = model.task == "embed"
        route, body = (
            ("embeddings", {"input": "Hello"})
            if embeds
            else ("rerank", {"query": "Hi", "documents": ["Hello"]})
        )
    elif model.template:
        route, body = (
            "chat/completions",
            {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64},
        )
    else:
        route, body = "completions", {"prompt": "Hello"}
    key = ' -H "Authorization: Bearer $OPENAI_API_KEY"' if keyed else ""
    data = shlex.quote(json.dumps({"model": model.name, **body}))
    return f"curl {url}/v1/{route} -H 'Content-Type: application/json'{key} -d {data}"
