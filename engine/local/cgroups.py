"""A container's limits on memory and cores, which neither psutil nor torch takes into account."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # entries of memory.stat that count as usage, but that the kernel can drop


# Each of these lists the files of cgroups v2, and then those of v1.
_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles(
        "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def cgroup_free_bytes(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit."""
    for folder in _folders(root, "memory"):
        for files in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # there is no such file, or the limit is "max"
                limit = int((folder / files.limit).read_text())
                usage = int((folder / files.usage).read_text())
                lines = (folder / "memory.stat").read_text().splitlines()
                stats = dict(line.split() for line in lines)
                page_cache = sum(int(stats.get(name, 0)) for name in files.page_cache)
                yield max(0, limit - usage + page_cache)


def cgroup_cores(root: Path) -> Iterator[int]:
    """The whole cores that each CPU quota pays for."""
    for folder in _folders(root, "cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield max(1, math.floor(quota / period))


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors. In a container, only some of them exist."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # v2 has one tree for all controllers
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        own_group = Path(group.lstrip("/"))
        for path in (own_group, *own_group.parents):
            yield mount / path
