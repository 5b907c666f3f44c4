"""Whether TensorRT-LLM could run here, found without importing it or starting CUDA."""

from __future__ import annotations

import ctypes
import os
from importlib.util import find_spec


def unusable_reason() -> str | None:
    """Why TensorRT-LLM cannot run on this machine, or None if it may."""
    if find_spec("tensorrt_llm") is None:
        return "TensorRT-LLM is not installed"
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if _gpu_count() == 0:
        return "no NVIDIA GPU was found"
    return None


def _gpu_count() -> int:
    """Asks the driver's management library, which leaves the choice of devices open for CUDA."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    if nvml.nvmlInit_v2() != 0:
        return 0
    count = ctypes.c_uint(0)
    nvml.nvmlDeviceGetCount_v2(ctypes.pointer(count))
    nvml.nvmlShutdown()
    return count.value
