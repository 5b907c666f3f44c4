"""Ending a request's work from outside, with an error in place of a bare cancellation."""

from __future__ import annotations

import asyncio
import sys
from types import TracebackType


class Interruptible:
    """A `with` block that a callback can cut short. It costs less than running the block as a task."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._error: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        """Cancel what the block awaits, and have the block raise `error`. Call it only during the block."""
        self._error = error
        self._task.cancel()

    def __enter__(self) -> Interruptible:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._error is None:
            return
        if sys.version_info >= (3, 11) and self._task.uncancel():
            return  # Somebody else has cancelled the task too, and that wins.
        if kind is asyncio.CancelledError:
            raise self._error from None
