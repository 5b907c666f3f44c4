"""Brings what other libraries would print by themselves into the log of a process that we own."""

from __future__ import annotations

import logging
import os
from typing import Any

# When it is imported, each of these gives its logger a handler that writes plain text to standard error.
_SELF_PRINTING = ("transformers", "huggingface_hub")


def capture_library_logs() -> None:
    """Send Python's warnings, and the records of transformers and the Hub, to the root logger's handlers."""
    logging.captureWarnings(True)
    make_record = logging.getLogRecordFactory()

    # The libraries are imported later, if at all, so their handlers are removed just before they are used.
    def make_record_for_root(name: str | None, *args: Any, **options: Any) -> logging.LogRecord:
        if name and name.startswith(_SELF_PRINTING):
            library_logger = logging.getLogger(name.partition(".")[0])
            library_logger.handlers = []
            library_logger.propagate = True
        return make_record(name, *args, **options)

    logging.setLogRecordFactory(make_record_for_root)


def hide_progress_bars() -> None:
    """Turn off the bars of the Hub and of transformers, which read this variable when they are imported."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
