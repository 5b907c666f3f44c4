"""The versions and hardware that a bug report needs. Nothing here imports a library or touches a GPU."""

from __future__ import annotations

import platform
import subprocess
import sys
from collections import Counter
from importlib import metadata

from engine.protocol import GrammarBackend
from openai_frontend.release import version

NVIDIA_SMI = (
    "nvidia-smi",
    "--query-gpu=driver_version,name,memory.total,compute_cap",
    "--format=csv,noheader",
)
NVIDIA_SMI_TIMEOUT = 20.0  # seconds; it hangs when a GPU has fallen off the bus


def describe_environment(grammar_backend: GrammarBackend | None) -> dict[str, str | None]:
    """Call this after the engine has started, or failed to. None stands for what is absent or unknown."""
    backend = None
    if grammar_backend is not None:
        backend = f"{grammar_backend} {_version_of(grammar_backend) or '(not installed)'}"
    driver, gpus = _query_gpus()
    return {
        "openai_frontend": version(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": _version_of("torch"),
        "transformers": _version_of("transformers"),
        "tensorrt_llm": _version_of("tensorrt_llm"),
        "grammar_backend": backend,
        "cuda": _cuda_version(),
        "driver": driver,
        "gpus": gpus,
    }


def _version_of(package: str) -> str | None:
    """The loaded module's version comes first, since it may not be the installed distribution."""
    loaded = getattr(sys.modules.get(package), "__version__", None)
    if loaded:
        return str(loaded)
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cuda_version() -> str | None:
    """The CUDA release that torch was built for."""
    cuda: str | None = getattr(sys.modules.get("torch.version"), "cuda", None)
    return cuda


def _query_gpus() -> tuple[str | None, str | None]:
    """The driver's version, and the GPUs, with identical ones counted together."""
    try:
        result = subprocess.run(
            NVIDIA_SMI, capture_output=True, text=True, timeout=NVIDIA_SMI_TIMEOUT, check=False
        )
    except FileNotFoundError:
        return None, None
    except (OSError, subprocess.TimeoutExpired) as error:
        return None, f"unknown: {error}"
    if result.returncode != 0:
        complaint = (result.stdout + result.stderr).strip().partition("\n")[0]
        return None, f"unknown: {complaint}"

    driver = None
    counts: Counter[str] = Counter()
    for line in result.stdout.strip().splitlines():
        driver, _, gpu = line.partition(", ")
        name_and_memory, _, capability = gpu.rpartition(", ")
        counts[f"{name_and_memory}, compute capability {capability}"] += 1
    gpus = "; ".join(f"{count} x {gpu}" for gpu, count in counts.items())
    return driver, gpus or None
