"""What each route needs of its caller. A route that is not listed as open needs a key."""

from __future__ import annotations

from typing import Literal

# What a route does: use a model, list models, load or unload them, give metrics, give health, or anything
# else. "health" needs no key, but --openai-restricted-api can guard it.
Access = Literal["inference", "models", "admin", "metrics", "health", "other"]

HEALTH_CHECKS = frozenset({"/health", "/health/ready", "/ping", "/v2/health/live", "/v2/health/ready"})
STATIC_PAGES = frozenset({"/", "/docs", "/openapi.json"})
STATIC_PREFIX = "/playground/"
MODEL_CONTROL = ("/v1/models/", "/v2/repository/models/")


def access_for(method: str, path: str) -> Access | None:
    """None for a static page, which is open to all."""
    path = path.removesuffix("\n")  # The router's patterns end in `$`, which lets one newline through.
    if path in HEALTH_CHECKS:
        return "health"
    if method == "POST":
        if path.startswith(MODEL_CONTROL):
            return "admin"
        return "models" if path == "/v2/repository/index" else "inference"
    if method in ("GET", "HEAD") and (path in STATIC_PAGES or path.startswith(STATIC_PREFIX)):
        return None
    if path == "/metrics":
        return "metrics"
    if path.startswith(("/v1/models", "/v2/models")):
        return "models"
    return "inference" if path.startswith("/v1/responses") else "other"
