"""Fewer, larger events while the event loop has no time for more.

Cost follows events, not tokens. A loop that only sends whatever is waiting settles at 100% busy, with turns
so long that new connections wait for seconds. So while it is that busy, a fast stream's events are spaced
a little apart. The spacing keeps shrinking back to nothing, and never holds a stream's first or last token.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic, thread_time

WINDOW = 0.05  # seconds between two looks at the loop's load
BUSY = 0.75  # the share of a core from which the loop counts as behind
CROWD = 32  # generations; with fewer, the loop's turns are short however busy it is
LEAST_SPACING, MOST_SPACING = 0.002, 0.018  # seconds; a stream of 50 tokens a second is never held


class Pacer:
    def __init__(self) -> None:
        self.spacing = 0.0  # between two events of one stream
        self.next_look = 0.0
        self._generations = 0
        self._looked_at = monotonic()
        self._cpu = 0.0
        self._held: dict[Callable[[], object], None] = {}

    def join(self) -> None:
        self._generations += 1

    def leave(self) -> None:
        self._generations -= 1
        if self._generations < CROWD:
            self.spacing = 0.0

    def look(self, now: float) -> None:
        """Readers call this, on the loop, once `next_look` has passed. An idle server has no timer."""
        cpu = thread_time()
        elapsed, busy = now - self._looked_at, cpu - self._cpu
        if self._generations < CROWD or not self.next_look:
            self.spacing = 0.0
        elif busy > BUSY * elapsed:
            self.spacing = min(MOST_SPACING, max(LEAST_SPACING, self.spacing * 2))
        else:
            self.spacing = self.spacing * 0.85 if self.spacing >= LEAST_SPACING else 0.0
        self._looked_at, self._cpu, self.next_look = now, cpu, now + WINDOW

    def hold(self, wake: Callable[[], object]) -> None:
        """Call `wake` within the spacing. One timer serves all streams."""
        if not self._held:
            asyncio.get_running_loop().call_later(self.spacing, self._release)
        self._held[wake] = None

    def _release(self) -> None:
        held, self._held = self._held, {}
        for wake in held:
            wake()
