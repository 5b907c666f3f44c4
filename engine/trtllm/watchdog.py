"""Noticing that the engine is dead when the library does not say so. There are three signs:

- Its health check fails.
- A call into the library does not return. In 1.2, a send to a dead worker blocks for ever. While requests
  make no progress, the watchdog has a harmless message sent, so that this sign shows early.
- Requests make no progress for the stall timeout, as when a worker is alive but hangs.
"""

from __future__ import annotations

from asyncio import sleep

from engine.trtllm.llm_thread import LlmThread
from engine.trtllm.stats import StatsPoller

TICK = 1.0  # seconds, at most
BLOCKED_TIMEOUT = 10.0  # seconds that one call into the library may take, at most


class Watchdog:
    """It counts its own ticks, not elapsed time, so a pause of this process is not blamed on the engine."""

    def __init__(self, thread: LlmThread, stats: StatsPoller, stall_timeout: float) -> None:
        self.found_thread_blocked = False
        self._thread = thread
        self._stats = stats
        self._stall_timeout = stall_timeout
        # A probe and the wait for it take half of the stall timeout at most, which leaves time to exit.
        self._blocked_timeout = min(BLOCKED_TIMEOUT, stall_timeout / 4)
        self._tick = min(TICK, self._blocked_timeout / 4)

    async def wait_for_death(self) -> str:
        """Returns the cause, once the engine is dead."""
        thread = self._thread
        blocked = 0.0  # seconds since the thread last came back from the library
        stalled = 0.0  # seconds for which the engine has had requests since it last made progress
        next_probe = self._blocked_timeout
        while True:
            activity = self._activity()
            progress = self._progress()
            thread.check_health()
            await sleep(self._tick)

            if self._activity() == activity:
                blocked += self._tick
            else:
                blocked = 0.0

            # Only progress resets this clock, so clients that give up and retry cannot hide a hang.
            if self._progress() != progress:
                stalled = 0.0
                next_probe = self._blocked_timeout
            elif thread.submitted:
                stalled += self._tick

            if not thread.healthy:
                return "its health check failed"
            if blocked >= self._blocked_timeout:
                self.found_thread_blocked = True
                return f"a call into it has not returned for {self._blocked_timeout:g} s"
            if stalled >= self._stall_timeout:
                return f"it made no progress for {self._stall_timeout:g} s"
            if stalled >= next_probe:
                next_probe += self._blocked_timeout
                thread.probe()

    def _activity(self) -> int:
        return self._thread.calls + self._thread.responses

    def _progress(self) -> int:
        """A long prompt gets no response until all its chunks are computed, so prefill counts too."""
        return self._thread.responses + self._stats.latest.prefill_tokens
