"""What each route needs of its caller. A route that is not listed as open needs a key."""

from __future__ import annotations

import re
from typing import Literal

# What a route does: use a model, list models, load or unload them, or anything else.
Access = Literal["inference", "models", "admin", "other"]

HEALTH_CHECKS = frozenset({"/health", "/health/ready", "/ping", "/v2/health/live", "/v2/health/ready"})
STATIC_PAGES = frozenset({"/", "/docs", "/openapi.json"})
STATIC_PREFIX = "/playground/"
MODEL_CONTROL = re.compile(r"/v1/models/.*|/v2/repository/models/.*", re.DOTALL)


def access_for(method: str, path: str) -> Access | None:
    """None for a route that is open to all."""
    if path in HEALTH_CHECKS or path in STATIC_PAGES or path.startswith(STATIC_PREFIX):
        return None
    if method == "POST":
        if MODEL_CONTROL.fullmatch(path):
            return "admin"
        return "models" if path == "/v2/repository/index" else "inference"
    if path.startswith(("/v1/models", "/v2/models")):
        return "models"
    return "inference" if path.startswith("/v1/responses") else "other"
