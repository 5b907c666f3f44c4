"""The variables that Ray reads when it is imported, and that its processes inherit."""

from __future__ import annotations

import os

from openai_frontend.models.loading import has_weights
from openai_frontend.settings import Settings

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name, this works on Linux too. Without it Ray finds its own address by connecting a socket to a
# public one, takes that address for 127.0.0.1, and listens on every interface.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
PLAIN_LOGS = {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}  # Ray would fold request lines that look alike.


def prepare_environment(settings: Settings) -> None:
    os.environ.update(NO_REPORTS)
    defaults = dict(PLAIN_LOGS)
    if settings.log_format == "json":
        defaults["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"
    if not settings.ray_address:
        os.environ.update(LOOPBACK)
        defaults["RAY_AUTH_MODE"] = "token"  # or any user of this machine could run code as ours
        defaults["RAY_worker_niceness"] = "0"  # Ray would run replicas at a low priority.
        # Ray would give each replica one thread.
        replicas = sum(model.replicas or 1 for model in settings.models if has_weights(model))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        defaults["OMP_NUM_THREADS"] = str(max(1, cores // max(1, replicas)))
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
