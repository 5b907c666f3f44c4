"""The ingress and the replicas as Ray Serve deployments, and Ray's handles as `Replicas`."""

from __future__ import annotations

import asyncio
import gc
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from typing import Any

import ray
from prometheus_client.core import Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from openai_frontend.api.models import Model
from openai_frontend.api.services import Services
from openai_frontend.cluster.ingress import Ingress
from openai_frontend.cluster.placement import Placement, placements, warn_of_what_is_not_shared
from openai_frontend.cluster.relay import RETRY_AFTER
from openai_frontend.cluster.replica import Replica
from openai_frontend.cluster.runtime import keep_replica_on_loopback
from openai_frontend.cluster.wire import Call, Chunk, ReplicaLost
from openai_frontend.errors import RateLimited, Unavailable
from openai_frontend.models.loading import has_weights
from openai_frontend.models.text import hide_torch
from openai_frontend.operations.logs import configure_logging
from openai_frontend.settings import Settings

logger = logging.getLogger(__name__)

ROUTER = "openai_frontend.cluster.router.AffinityRouter"
QUIET = {"log_level": "WARNING", "enable_access_log": False}  # We log each request ourselves.
ANSWER_SECONDS = 5.0  # for a replica to describe itself or give its metrics
STATUS_SECONDS = 1.0  # how long a count of replicas is believed
INGRESS_OPTIONS = {
    "max_ongoing_requests": 4096,
    "max_queued_requests": 4096,
    "autoscaling_config": {"min_replicas": 1, "max_replicas": 64, "target_ongoing_requests": 128},
    "ray_actor_options": {"num_cpus": 0},
}
RAY_FAILURES = (RayError, RayServeException)


def _enter_worker(settings: Settings, needs_torch: bool) -> str:
    """What the command does for its process. Gives the replica's name."""
    configure_logging(settings.log_level, settings.log_format)
    keep_replica_on_loopback()
    if not needs_torch:
        hide_torch()
    return str(serve.get_replica_context().replica_id.unique_id)


class ModelDeployment(Replica):
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Ray awaits it.
        name = _enter_worker(settings, has_weights(settings.models[0]))
        super().__init__(await asyncio.to_thread(Services.load, settings), name)
        self._stack.push_async_callback(self._services.close)
        await self.open()
        gc.collect()
        gc.freeze()

    def __del__(self) -> Any:
        """Ray calls this after the drain, and awaits the result. Python may call it too, with no loop."""
        if hasattr(self, "_stack") and asyncio._get_running_loop():
            return self.close()
        return None


class IngressDeployment:
    async def __init__(self, settings: Settings, *handles: Any) -> None:  # type: ignore[misc]
        name = _enter_worker(settings, needs_torch=False)
        self._ingress = Ingress(settings, [RayReplicas(handle) for handle in handles], f"ingress-{name}")
        self._stack = AsyncExitStack()
        await self._stack.enter_async_context(self._ingress.opened())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_without_id(message: Message) -> None:
                if message["type"] == "http.response.start":  # Ray's proxy adds the same one.
                    message["headers"] = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
                await send(message)

            if scope["type"] == "http":
                await self._ingress.app(scope, receive, send_without_id)
            elif scope["type"] == "lifespan":  # The constructor has run the app's own.
                await receive()
                await send({"type": "lifespan.startup.complete"})
                await receive()
                await self._stack.aclose()
                await send({"type": "lifespan.shutdown.complete"})

        return app


class RayReplicas:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._call = handle.options(method_name="call", stream=True)
        self._running, self._counted_at = 0, -STATUS_SECONDS
        self._counting = asyncio.Lock()

    async def call(self, call: Call) -> AsyncGenerator[Chunk, None]:
        response, ended = self._call.remote(call), False
        try:
            async for chunk in response:
                ended = chunk.last
                yield chunk
                if ended:
                    return
        except BackPressureError:
            ended, message = True, "The model's queue is full. Please retry."
            raise RateLimited(message, code="queue_full", headers=RETRY_AFTER) from None
        except RAY_FAILURES as error:
            ended = True
            logger.warning("A replica of %s failed a request: %s", self._name, type(error).__name__)
            raise ReplicaLost from error
        finally:
            if not ended:
                response.cancel()

    async def describe(self) -> list[Model]:
        try:
            return list(await asyncio.wait_for(self._handle.describe.remote(), ANSWER_SECONDS))
        except (asyncio.TimeoutError, *RAY_FAILURES):
            raise Unavailable("A model has no replica up. Please retry.", headers=RETRY_AFTER) from None

    async def metrics(self) -> list[list[Metric]]:
        try:
            answers = await self._handle.broadcast("metrics").results_async(
                timeout_s=ANSWER_SECONDS, return_exceptions=True
            )
        except (TimeoutError, *RAY_FAILURES) as error:
            logger.warning("No metrics from %s: %s", self._name, type(error).__name__)
            return []
        return [answer for answer in answers if isinstance(answer, list)]

    async def running(self) -> int:
        async with self._counting:
            if time.monotonic() - self._counted_at >= STATUS_SECONDS:
                try:
                    status: Any = await asyncio.wait_for(asyncio.to_thread(serve.status), ANSWER_SECONDS)
                except (asyncio.TimeoutError, *RAY_FAILURES):
                    pass  # Replicas go on serving while Ray's controller is away, so the last count stands.
                else:
                    application = status.applications.get(self._handle.app_name)
                    deployment = application.deployments.get(self._name) if application else None
                    self._running = deployment.replica_states.get("RUNNING", 0) if deployment else 0
                self._counted_at = time.monotonic()
            return self._running

    @property
    def _name(self) -> str:
        return str(self._handle.deployment_name)


def cluster_placements(settings: Settings) -> list[Placement]:
    return placements(settings, ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0)


def model_application(placement: Placement) -> Any:
    router: dict[str, Any] = {"request_router_class": ROUTER}
    deployment = serve.deployment(ModelDeployment).options(
        name=placement.name,
        request_router_config=RequestRouterConfig(**router),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        max_constructor_retry_count=1,  # at the first start; a replica that is lost later is always replaced
        logging_config=QUIET,
        **placement.options,
    )
    return deployment.bind(placement.settings)


def whole_application(settings: Settings) -> Any:
    """The models, and an ingress of its own behind Ray's HTTP proxies."""
    warn_of_what_is_not_shared(settings, one_machine=False)
    ingress = serve.deployment(serve.ingress()(IngressDeployment)).options(
        name="ingress",
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        logging_config=QUIET,
        **INGRESS_OPTIONS,
    )
    return ingress.bind(settings, *map(model_application, cluster_placements(settings)))
