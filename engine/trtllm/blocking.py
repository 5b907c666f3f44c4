"""Running the library's calls that can hang for ever, so that neither the caller nor the process does."""

from __future__ import annotations

import logging
import os
import threading
from concurrent.futures import Future
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

EXIT_GRACE = 3.0  # seconds that an exiting process gives a stuck call


def force_exit_if_stuck(call: Future[T]) -> None:
    """Once the process begins to exit, end it with status 1 if `call` has still not returned.

    TensorRT-LLM and MPI wait for their workers in exit hooks of their own, which would hang likewise.
    """
    exiting = threading.Event()

    def guard() -> None:
        exiting.wait()
        threading.Event().wait(EXIT_GRACE)
        if not call.done():
            logger.error("TensorRT-LLM has not stopped; exiting without it")
            os._exit(1)

    threading.Thread(target=guard, name="trtllm-exit-guard", daemon=True).start()
    # `atexit` comes too late: its hooks run after MPI's threads have been joined.
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
