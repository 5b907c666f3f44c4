"""What a route can need of its caller. Each router declares one of these."""

from __future__ import annotations

from typing import Literal

Access = Literal[
    "open",  # a static page: anybody may read it
    "health",  # needs no key, but --openai-restricted-api can guard it
    "inference",  # uses a model, or what a model has answered
    "models",  # lists or describes models
    "admin",  # loads or unloads models
    "metrics",
    "other",  # needs a key, and nothing more
]
