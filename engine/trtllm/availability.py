"""Whether TensorRT-LLM could run here, and on which GPUs, found without importing it or starting CUDA."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_NVML_SUCCESS = 0


def unusable_reason() -> str | None:
    """Why TensorRT-LLM cannot run on this machine, or None if it may."""
    if find_spec("tensorrt_llm") is None:
        return "TensorRT-LLM is not installed"
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    with _nvml() as nvml:
        if nvml is None or _gpu_count(nvml) == 0:
            return "no NVIDIA GPU was found"
    return None


def gpu_architectures() -> set[int]:
    """The SM versions of this machine's GPUs, such as 90 for an H100. Empty if the driver does not tell."""
    architectures: set[int] = set()
    with _nvml() as nvml:
        if nvml is None:
            return architectures
        for index in range(_gpu_count(nvml)):
            device = ctypes.c_void_p()
            if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(device)) != _NVML_SUCCESS:
                continue
            major = ctypes.c_int()
            minor = ctypes.c_int()
            get_capability = nvml.nvmlDeviceGetCudaComputeCapability
            if get_capability(device, ctypes.pointer(major), ctypes.pointer(minor)) == _NVML_SUCCESS:
                architectures.add(10 * major.value + minor.value)
    return architectures


@contextmanager
def _nvml() -> Iterator[ctypes.CDLL | None]:
    """The driver's management library, if it works. Starting CUDA would freeze CUDA_VISIBLE_DEVICES."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        nvml = None
    if nvml is None or nvml.nvmlInit_v2() != _NVML_SUCCESS:
        yield None
        return
    try:
        yield nvml
    finally:
        nvml.nvmlShutdown()


def _gpu_count(nvml: ctypes.CDLL) -> int:
    count = ctypes.c_uint(0)
    nvml.nvmlDeviceGetCount_v2(ctypes.pointer(count))
    return count.value
