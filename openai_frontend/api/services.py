"""What a route can reach, given its request."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from starlette.requests import Request

from openai_frontend.generation.pipeline import Pipeline
from openai_frontend.models.registry import Registry
from openai_frontend.operations.exchange import Exchange
from openai_frontend.operations.lifetime import Operations
from openai_frontend.settings import Settings


@dataclass(frozen=True)
class Services:
    """The state of one server, shared by all its listeners."""

    settings: Settings
    registry: Registry
    operations: Operations
    pipeline: Pipeline
    large_bodies: Counter[str] = field(default_factory=Counter)  # bytes that each caller's requests hold

    @classmethod
    def load(cls, settings: Settings) -> Services:
        """Blocks until the initial models are loaded."""
        registry = Registry(settings)
        operations = Operations(settings, registry)
        registry.load_initial()
        return cls(settings, registry, operations, Pipeline(settings, registry, operations))

    @property
    def alive(self) -> bool:
        """False once an engine has died for good, so that only a restart can help."""
        return all(report.alive or report.recovers for report in (m.report() for m in self.registry.models()))

    @property
    def ready(self) -> bool:
        return not self.pipeline.draining and all(model.report().alive for model in self.registry.models())

    async def close(self) -> None:
        self.pipeline.workers.close()
        await self.registry.close()
        await self.operations.close()


def services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


def exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope["exchange"]
    return exchange
