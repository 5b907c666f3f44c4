"""When readers are told of new tokens: all together, and less often while the event loop is behind.

An engine's step brings a token for every stream. The pacer tells all their readers in one callback, which
costs far less than waking a task for each.

CPU is spent on events, not on tokens. A loop that always sends whatever is waiting settles at 100% busy,
with turns so long that new connections wait for seconds. So while the loop is that busy, the pacer keeps a
fast stream's events a few milliseconds apart, and each event carries several tokens. The spacing shrinks
back to nothing with the load. A stream's first and last tokens do not come through here, and never wait.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic, thread_time

WINDOW = 0.05  # seconds between two measurements of the loop's load
BUSY = 0.75  # the share of a core from which the loop counts as behind
CROWD = 32  # With fewer generations than this, the loop's turns are short however busy it is.
LEAST_SPACING = 0.002  # seconds
MOST_SPACING = 0.018  # seconds; so a stream of 50 tokens a second is never held
SHRINK = 0.85  # of the spacing, for each window in which the loop is not behind

# Takes a stream's new tokens. It may return a function that sends them, which is called in the same turn.
Reader = Callable[[], Callable[[], None] | None]


class Pacer:
    def __init__(self) -> None:
        self.spacing = 0.0  # seconds between two events of one stream
        self._generations = 0
        self._measured_at = 0.0
        self._cpu_seconds = 0.0
        self._due: list[Reader] = []  # to call in the loop's next turn
        self._held: list[Reader] = []  # to call when the timer fires

    def join(self) -> None:
        self._generations += 1

    def leave(self) -> None:
        self._generations -= 1
        if self._generations < CROWD:
            self.spacing = 0.0

    def schedule(self, reader: Reader, last_event_at: float) -> None:
        """Call `reader` as soon as the spacing allows. Neither it nor its result may raise."""
        if self.spacing and monotonic() - last_event_at < self.spacing:
            if not self._held:
                asyncio.get_running_loop().call_later(self.spacing, self._call, self._held)
            self._held.append(reader)
        else:
            if not self._due:
                asyncio.get_running_loop().call_soon(self._call, self._due)
            self._due.append(reader)

    def _call(self, waiting: list[Reader]) -> None:
        readers = waiting.copy()
        waiting.clear()
        # All events are made before any is sent. A system call between two readers would push their code
        # out of the processor's caches.
        sends = [reader() for reader in readers]
        for send in sends:
            if send is not None:
                send()
        now = monotonic()
        if now - self._measured_at >= WINDOW:
            self.measure(now)

    def measure(self, now: float) -> None:
        """Adjust the spacing to the loop's load since the last call. An idle server makes no calls."""
        cpu_seconds = thread_time()
        load = (cpu_seconds - self._cpu_seconds) / (now - self._measured_at)
        self._measured_at = now
        self._cpu_seconds = cpu_seconds
        if self._generations < CROWD:
            self.spacing = 0.0
        elif load > BUSY:
            self.spacing = min(MOST_SPACING, max(LEAST_SPACING, self.spacing * 2))
        elif self.spacing >= LEAST_SPACING:
            self.spacing *= SHRINK
        else:
            self.spacing = 0.0
