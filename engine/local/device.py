"""Preparing PyTorch to compute a model: its device and its number of threads. The encoder uses this too."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from engine.errors import StartupError
from engine.local.cgroups import cgroup_cores


def choose_device(name: str) -> torch.device:
    """The device that `--device` names, once it has been seen to work."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except Exception as error:
        raise StartupError(f"PyTorch cannot use the device {name!r} here. Try --device cpu.") from error


def limit_threads_to_cpu_quota() -> None:
    """In a container, more threads than the quota pays for would spend it on waiting for each other."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    cores = min(cgroup_cores(Path("/")), default=None)
    if cores is not None and cores < torch.get_num_threads():
        torch.set_num_threads(cores)
