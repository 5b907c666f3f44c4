"""Putting the stand-in for TensorRT-LLM in place, here or in a child process. See its `__init__.py`."""

import os
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

FOLDER = str(Path(__file__).resolve().parent)
PROFILES = ("1.2", "1.3+")

_imported = {}  # profile -> its modules, kept so that their tokenizer loads once


def _variables(profile, switches):
    return {f"TRTLLM_STANDIN_{k.upper()}": str(v) for k, v in {"profile": profile, **switches}.items()}


def environment(profile, **switches):
    """The environment of a process that finds the stand-in: `environment("1.2", step_ms=5)`."""
    path = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    return {**os.environ, **_variables(profile, switches), "PYTHONPATH": path}


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "tensorrt_llm"}


@contextmanager
def standin(profile, **switches):
    """Within the block, `tensorrt_llm` is the stand-in, which is also what it yields."""
    before = _take_modules()
    sys.modules.update(_imported.get(profile, {}))
    sys.path.insert(0, FOLDER)
    try:
        with patch.dict(os.environ, _variables(profile, switches)):
            yield import_module("tensorrt_llm")
    finally:
        sys.path.remove(FOLDER)
        _imported[profile] = _take_modules()
        sys.modules.update(before)
