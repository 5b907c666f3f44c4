"""The variables that Ray reads when it is imported, and that its processes inherit."""

from __future__ import annotations

import os

from openai_frontend.settings import Settings

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name, this variable works on Linux too. Without it, Ray looks up the machine's outside address
# by connecting a socket to a public one, uses that in place of 127.0.0.1, and listens on every interface.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# By default, Ray colours the replicas' log lines, and merges those that look alike, as request lines do.
PLAIN_LOGS = {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}


def prepare_environment(settings: Settings) -> None:
    """Set Ray's variables. NO_REPORTS and LOOPBACK are forced; for the others, the user's own value wins."""
    os.environ.update(NO_REPORTS)
    defaults = dict(PLAIN_LOGS)
    if settings.log_format == "json":
        defaults["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"

    starts_own_ray = not settings.ray_address
    if starts_own_ray:
        os.environ.update(LOOPBACK)
        defaults["RAY_AUTH_MODE"] = "token"  # Otherwise any user of this machine could run code as our user.
        defaults["RAY_worker_niceness"] = "0"  # Ray's default runs replicas at a low priority.
        defaults["OMP_NUM_THREADS"] = str(_threads_per_replica(settings))  # Ray's default is 1.

    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _threads_per_replica(settings: Settings) -> int:
    """An equal share of the cores for each replica that computes."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # On Linux, a process may be limited to some of the cores.
        cores = len(os.sched_getaffinity(0))
    replicas = sum(model.replicas or 1 for model in settings.models if model.engine_traits.has_weights)
    return max(1, cores // max(1, replicas))
