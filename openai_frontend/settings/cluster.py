"""The settings of a server with several replicas."""

from dataclasses import dataclass

from openai_frontend.errors import StartupError
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.option import option


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """Replicas"""

    ray: bool = option(False, "run on Ray Serve")
    ray_address: str | None = option(None, "the Ray cluster to join (default: start one here)", "ADDRESS")
    store_url: str | None = option(None, "Valkey or Redis, to share stored responses and rate limits", "URL")

    def __post_init__(self) -> None:
        models: tuple[ModelSettings, ...] = getattr(self, "models", ())  # `Settings` has them
        for model in models:
            if (model.replicas or model.max_replicas) and not (self.ray or self.ray_address):
                flag = "--replicas" if model.replicas else "--max-replicas"
                raise StartupError(f"{flag} needs --ray. Without it, one process runs each model once.")
            if model.max_replicas and model.max_replicas < (model.replicas or 1):
                raise StartupError(f"{model.names[0]}: --max-replicas is less than --replicas.")
