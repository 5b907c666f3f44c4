import asyncio
import subprocess
import sys
import threading

import pytest

from engine.threads import in_daemon_thread


def test_the_future_gets_the_result_or_the_exception():
    assert in_daemon_thread(lambda: threading.current_thread().name, "named").result(30) == "named"
    with pytest.raises(SystemExit):
        in_daemon_thread(sys.exit, "failing").result(30)


def test_a_caller_may_settle_the_future_first(monkeypatch):
    crashes, release = [], threading.Event()
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    future = in_daemon_thread(release.wait, "late")
    (thread,) = [each for each in threading.enumerate() if each.name == "late"]
    future.set_exception(TimeoutError())
    release.set()
    thread.join()
    assert isinstance(future.exception(), TimeoutError)
    assert crashes == []


async def test_a_waiter_that_is_cancelled_does_not_lose_the_result():
    release = threading.Event()
    future = in_daemon_thread(release.wait, "awaited")
    asyncio.wrap_future(future).cancel()
    await asyncio.sleep(0)
    release.set()
    assert future.result(30) is True


def test_a_call_that_never_returns_does_not_hold_up_the_exit():
    script = "import threading, engine.threads as t; t.in_daemon_thread(threading.Event().wait, 'stuck')"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
