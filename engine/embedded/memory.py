"""How much memory there is to use, and giving it back."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# For cgroups v2 and v1: where the tree is mounted, the limit, the use, and its droppable parts.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min([psutil.virtual_memory().available, *cgroup_room(Path("/"))])


def cgroup_room(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit of this process's control group and its ancestors."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controller, group in memberships:
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, droppable = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / mount / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield max(0, room + sum(int(stats.get(name, 0)) for name in droppable))


def return_freed_memory() -> None:
    """Hand to the system what torch and glibc would otherwise keep for themselves."""
    torch.cuda.empty_cache()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def in_words(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"
