"""The settings of a server with several replicas."""

from dataclasses import dataclass

from openai_frontend.settings.option import option


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """Replicas"""

    ray: bool = option(False, "run on Ray Serve")
    ray_address: str | None = option(None, "the Ray cluster to join (default: start one here)", "ADDRESS")
    store_url: str | None = option(None, "Valkey or Redis, to share stored responses and rate limits", "URL")
