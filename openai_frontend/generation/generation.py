"""A job while it runs: it owns the job's places in the queue and its engine streams."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from time import monotonic

from engine.stream import Stream
from openai_frontend.errors import InvalidRequest
from openai_frontend.generation.choice import Choice
from openai_frontend.generation.events import Answer, Update, Usage, answer_of
from openai_frontend.generation.pacing import Pacer
from openai_frontend.generation.plan import Plan
from openai_frontend.models.admission import Ticket
from openai_frontend.operations.exchange import Exchange


class Generation:
    """The updates of all of a job's choices.

    Read it with `collect`, with `async for`, or on the hot path with `wait` and `take` until `done`.
    `close` aborts whatever still runs; the exchange's end calls it too, so no exit can leak work.
    """

    def __init__(
        self,
        plan: Plan,
        exchange: Exchange,
        observe_gap: Callable[[float, int], None],
        pacer: Pacer,
        max_backlog: int,
    ) -> None:
        self.plan = plan
        self.exchange = exchange
        self.done = False
        self.interval = 1  # tokens to gather before the reader is woken, once the first have gone
        self._observe_gap = observe_gap
        self._pacer = pacer
        self._max_backlog = max_backlog
        self._loop = asyncio.get_running_loop()
        self._ticket = Ticket(exchange.caller.id, len(plan.requests), self._start_choice, self.fail)
        self._choices: list[Choice] = []
        self._streams: list[Stream] = []
        self._last_tokens_at: list[float] = []
        self._placed: set[int] = set()  # choices that hold a place in the engine
        self._ready: dict[int, None] = {}  # choices that have something to take
        self._unfinished = len(plan.requests)
        self._waiter: asyncio.Future[None] | None = None
        self._sending = False  # the reader has taken updates, and has not come back for more
        self._error: Exception | None = None
        self._cache_key: bytes | None = None
        self._recorded: list[Update] = []
        self._cached: tuple[list[Update], Usage] | None = None

    def start(self, cache_key: bytes | None) -> None:
        """Answer from the response cache, or join the queue, which may refuse."""
        replies = self.plan.model.replies
        self._pacer.join()
        self.exchange.cleanups += (self._pacer.leave, self.close)
        if cache_key and replies:
            reply = replies.get(cache_key)
            self.exchange.cache_hit = reply is not None
            if reply is not None:
                self._cached = pickle.loads(reply)  # written by `take` in this process, and by nobody else
                return
            self._cache_key = cache_key
        self.exchange.queued_at = monotonic()
        self.plan.model.admission.enter(self._ticket)

    @property
    def usage(self) -> Usage:
        """So far. Each prompt counts once, however many choices continue it."""
        if self._cached:
            return replace(self._cached[1], cached_tokens=self._cached[1].prompt_tokens)
        return Usage(
            sum(len(prompt.ids) for prompt in self.plan.prompts),
            sum(choice.cached_tokens for choice in self._choices[:: self.plan.job.n]),
            sum(choice.tokens for choice in self._choices),
            sum(choice.reasoning_tokens for choice in self._choices),
        )

    def wait(self) -> asyncio.Future[None]:
        """Done when `take` has something to give or to raise, or when somebody calls `wake`."""
        self._sending = False
        waiter = self._waiter = self._loop.create_future()
        if self._ready or self._error or self._cached:
            self.wake()
        return waiter

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def fail(self, error: Exception) -> None:
        """Abort the work, and have the reader raise `error`."""
        self._error = self._error or error
        self.close()
        self.wake()

    def take(self) -> list[Update]:
        """One update for each choice that has moved, holding all that it has waiting."""
        if self._error:
            raise self._error
        if self._cached:
            return self._take_cached(self._cached[0])
        ready, self._ready = self._ready, {}
        self._sending = True
        updates = []
        now = monotonic()
        if now > self._pacer.next_look:
            self._pacer.look(now)
        for index in ready:
            stream = self._streams[index]
            step = stream.take()
            if step is None:
                continue
            if last := self._last_tokens_at[index]:
                self._observe_gap(now - last, len(step.token_ids) or 1)
            elif self.exchange.first_token_at is None:
                self.exchange.first_token_at = now
            self._last_tokens_at[index] = now
            update = self._choices[index].read(step)
            updates.append(update)
            if update.finish:
                self._finish_choice(index, update.finish.reason)
            elif stream.ended:
                self._ready[index] = None  # Its failure comes next, after this output has been sent.
        if self._cache_key:
            self._record(self._cache_key, updates)
        return updates

    async def __aiter__(self) -> AsyncIterator[Update]:
        try:
            while not self.done:
                await self.wait()
                for update in self.take():
                    yield update
        finally:
            self.close()

    async def collect(self) -> list[Answer]:
        """Every choice, whole."""
        if not self.plan.job.stop and self.plan.job.tool_choice.parallel:
            self.interval = min(64, self._max_backlog)  # Only the engine can end it, so there is no hurry.
        updates: list[list[Update]] = [[] for _ in self.plan.requests]
        async for update in self:
            updates[update.choice].append(update)
        return [answer_of(of_choice) for of_choice in updates]

    def close(self) -> None:
        """Abort what still runs or waits, and leave the final counts in the exchange. Idempotent."""
        for stream in self._streams:
            stream.close()
        self._placed.clear()
        self.plan.model.admission.leave(self._ticket)
        if self.exchange.admitted_at or self._cached:
            usage = self.usage
            self.exchange.prompt_tokens = usage.prompt_tokens
            self.exchange.cached_tokens = usage.cached_tokens
            self.exchange.completion_tokens = usage.completion_tokens + sum(s.backlog for s in self._streams)

    def _start_choice(self) -> None:
        """Called by the queue, perhaps in the middle of another request's work: it must not raise."""
        index = len(self._choices)
        self.exchange.admitted_at = self.exchange.admitted_at or monotonic()
        try:
            choice = Choice(self.plan, index)
            stream = self.plan.model.engine.generate(self.plan.requests[index])
        except Exception as error:
            self.fail(error)
            return
        self._choices.append(choice)
        self._streams.append(stream)
        self._last_tokens_at.append(0.0)
        self._placed.add(index)
        stream.on_ready = partial(self._on_ready, index, stream)
        if stream.ended or stream.backlog:
            stream.on_ready()

    def _on_ready(self, index: int, stream: Stream) -> None:
        if stream.ended:
            self._free_place(index)  # now, since a slow reader must not keep others out of the engine
        elif self._sending:
            if stream.backlog > self._max_backlog:
                message = f"This stream was cut off: its reader fell {self._max_backlog} tokens behind."
                self.fail(InvalidRequest(message, code="reader_too_slow"))
        elif self.interval > 1 and self._last_tokens_at[index] and stream.backlog < self.interval:
            return
        elif index in self._ready:
            return  # Its reader is on the way.
        elif (spacing := self._pacer.spacing) and monotonic() - self._last_tokens_at[index] < spacing:
            self._ready[index] = None
            self._pacer.hold(self.wake)
            return
        self._ready[index] = None
        self.wake()

    def _free_place(self, index: int) -> None:
        if index in self._placed:
            self._placed.remove(index)
            self.plan.model.admission.release(self._ticket)

    def _finish_choice(self, index: int, reason: str) -> None:
        self._streams[index].close()  # A stop string ends a choice before its engine does.
        self._free_place(index)
        self.exchange.finish_reasons.append(reason)
        self._unfinished -= 1
        self.done = not self._unfinished

    def _record(self, key: bytes, updates: list[Update]) -> None:
        self._recorded += updates
        if self.done and (replies := self.plan.model.replies):
            replies.put(key, pickle.dumps((self._recorded, self.usage)))

    def _take_cached(self, updates: list[Update]) -> list[Update]:
        self.done = True
        self.exchange.first_token_at = monotonic()
        self.exchange.finish_reasons += [update.finish.reason for update in updates if update.finish]
        return updates
