"""Ending the process although a call into TensorRT-LLM has not returned."""

from __future__ import annotations

import logging
import os
import platform
import threading
import time
from concurrent.futures import Future
from typing import Any

from engine.errors import StartupError
from engine.threads import in_daemon_thread

logger = logging.getLogger(__name__)

EXIT_GRACE = 3.0  # seconds that an exiting process gives a stuck call


def require_exit_hook() -> None:
    """`force_exit_if_stuck` needs a private function of `threading`. Its absence must show at start-up."""
    if not hasattr(threading, "_register_atexit"):
        raise StartupError(
            f"Python {platform.python_version()} has no threading._register_atexit, which the TensorRT-LLM "
            "engine needs to exit when a worker hangs. Use Python 3.12."
        )


def force_exit_if_stuck(call: Future[Any]) -> None:
    """Once the process begins to exit, end it with status 1 if `call` has still not returned.

    TensorRT-LLM and MPI wait for their workers in exit hooks of their own, which would hang as `call` does.
    """
    exiting = threading.Event()

    def guard() -> None:
        exiting.wait()
        time.sleep(EXIT_GRACE)
        if not call.done():
            logger.error("TensorRT-LLM has not stopped; exiting without it")
            os._exit(1)

    in_daemon_thread(guard, "trtllm-exit-guard")
    # `atexit` comes too late: its hooks run after MPI's threads have been joined.
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
