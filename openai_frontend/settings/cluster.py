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
        # This runs as part of `Settings`, which has the models.
        models: tuple[ModelSettings, ...] = getattr(self, "models", ())
        on_ray = self.ray or self.ray_address
        for model in models:
            if not on_ray:
                _refuse_without_ray("--replicas", model.replicas)
                _refuse_without_ray("--max-replicas", model.max_replicas)
            if model.max_replicas and model.replicas and model.max_replicas < model.replicas:
                raise StartupError(f"{model.names[0]}: --max-replicas is less than --replicas.")


def _refuse_without_ray(flag: str, count: int | None) -> None:
    if count:
        raise StartupError(f"{flag} needs --ray. Without it, one process runs each model once.")
