"""Running a function on a daemon thread, for calls that may never return."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def in_daemon_thread(call: Callable[[], T], name: str) -> Future[T]:
    """Start `call` on a new thread. Unlike an executor's threads, this one is not waited for at exit.

    The future gets the call's result or exception. It cannot be cancelled, but a caller that gives up may
    settle it first, with `set_exception`; the call's own outcome is then dropped. On an event loop, await
    `asyncio.wrap_future(future)`, or pass that to `asyncio.wait` with a timeout.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        with suppress(InvalidStateError):
            try:
                result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
