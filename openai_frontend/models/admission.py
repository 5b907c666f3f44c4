"""The bounded, fair queue in front of one engine.

The engine has `capacity` places, one for each sequence. A free place goes to the caller who holds the
fewest, and callers who tie take turns. When the queue is full, the caller with the longest line loses
its newest request, so that one caller's flood cannot shut the others out.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from openai_frontend.errors import ApiError, RateLimited

RETRY_AFTER = {"retry-after": "1"}


@dataclass(slots=True, eq=False)
class Ticket:
    """One request's claim on places."""

    caller: str
    wanted: int  # places that it still waits for
    granted: Callable[[], object]  # called once for each place
    refused: Callable[[ApiError], object]  # called when it is put out of the queue
    held: int = 0
    deadline: asyncio.TimerHandle | None = None  # runs until its first place


class Admission:
    def __init__(self, capacity: int, max_queued: int, timeout: float) -> None:
        self.capacity = capacity
        self._max_queued = max_queued
        self._timeout = timeout
        self._lines: dict[str, dict[Ticket, None]] = {}
        self._held: Counter[str] = Counter()
        self._granting = False
        self.running = 0  # sequences
        self.queued = 0  # requests

    def check_room(self, caller: str) -> None:
        """Raise what `enter` would, so that no work is spent on a request that has no chance."""
        if self._full() and self._longer_line_than(caller) is None:
            raise self._queue_full()

    def enter(self, ticket: Ticket) -> None:
        """Queue a ticket, and grant what can be granted at once. Every ticket must `leave`."""
        self.check_room(ticket.caller)
        if self._full() and (line := self._longer_line_than(ticket.caller)):
            self._refuse(next(reversed(line)), self._queue_full())
        self._lines.setdefault(ticket.caller, {})[ticket] = None
        self.queued += 1
        wanted = ticket.wanted
        self._grant()
        if ticket.wanted == wanted:
            ticket.deadline = asyncio.get_running_loop().call_later(self._timeout, self._expire, ticket)

    def release(self, ticket: Ticket, places: int = 1) -> None:
        places = min(places, ticket.held)
        ticket.held -= places
        self.running -= places
        self._held[ticket.caller] -= places
        if not self._held[ticket.caller]:
            del self._held[ticket.caller]
        self._grant()

    def leave(self, ticket: Ticket) -> None:
        """Give up the ticket's wait and all its places. Idempotent."""
        self._dequeue(ticket)
        self.release(ticket, ticket.held)

    def _full(self) -> bool:
        return self.running >= self.capacity and self.queued >= self._max_queued

    def _longer_line_than(self, caller: str) -> dict[Ticket, None] | None:
        """The longest line, if it would still be no shorter than the caller's after giving way."""
        longest = max(self._lines.values(), key=len, default={})
        return longest if len(longest) > len(self._lines.get(caller, ())) + 1 else None

    def _grant(self) -> None:
        if self._granting:  # A grant can fail at once and release its place; the loop below goes on.
            return
        self._granting = True
        try:
            while self._lines and self.running < self.capacity:
                caller = min(self._lines, key=self._held.__getitem__)
                line = self._lines[caller] = self._lines.pop(caller)  # to the back, for ties
                ticket = next(iter(line))
                self._stop_deadline(ticket)
                ticket.wanted -= 1
                ticket.held += 1
                self._held[caller] += 1
                self.running += 1
                if not ticket.wanted:
                    self._dequeue(ticket)
                ticket.granted()
        finally:
            self._granting = False

    def _dequeue(self, ticket: Ticket) -> None:
        self._stop_deadline(ticket)
        line = self._lines.get(ticket.caller, {})
        if ticket in line:
            del line[ticket]
            self.queued -= 1
            if not line:
                del self._lines[ticket.caller]

    def _stop_deadline(self, ticket: Ticket) -> None:
        if ticket.deadline:
            ticket.deadline.cancel()
            ticket.deadline = None

    def _expire(self, ticket: Ticket) -> None:
        message = f"The model is busy: this request waited {self._timeout:g} seconds. Please retry."
        self._refuse(ticket, RateLimited(message, code="queue_timeout", headers=RETRY_AFTER))

    def _refuse(self, ticket: Ticket, error: ApiError) -> None:
        self._dequeue(ticket)
        ticket.refused(error)

    def _queue_full(self) -> RateLimited:
        return RateLimited("The model's queue is full. Please retry.", code="queue_full", headers=RETRY_AFTER)
