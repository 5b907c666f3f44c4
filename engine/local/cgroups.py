"""A container's limits on memory and cores, which neither psutil nor torch takes into account."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# For cgroups v2 and v1: the files that hold the limit and the use, and the use that is only page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def cgroup_room(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit."""
    for folder in _folders(root, "memory"):
        for limit, usage, droppable in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such file, or the limit is "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield max(0, room + sum(int(stats.get(name, 0)) for name in droppable))


def cgroup_cores(root: Path) -> Iterator[int]:
    """The whole cores that each CPU quota pays for."""
    for folder in _folders(root, "cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield max(1, math.floor(quota / period))


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """Where this process's group and its ancestors would be. In a container, only some are mounted."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(group.lstrip("/"))
            yield from (mount / path for path in (own, *own.parents))
