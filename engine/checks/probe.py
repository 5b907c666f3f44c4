"""What a check uses to talk to an engine: prompts, requests, bounded waits and validated replies."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.checks.errors import CheckFailed, CheckSkipped, CheckTimedOut, require
from engine.checks.replies import collect, validate
from engine.protocol import Constraint, Description, Engine, Feature, Request, Sampling, Step

# Short, and open-ended: after each, a language model has many likely tokens and much to say.
PROMPTS = (
    "Once upon a time, there lived a",
    "My favourite thing about the city is the",
    "She opened the box and found a",
    "The committee's report says that",
    "On the way home, we talked about",
    "The best way to learn is to",
    "Nobody in the village knew why the",
    "Last summer, my brother bought a",
    "The captain looked at the map and",
    "Scientists have long wondered how",
    "In the middle of the night, the",
    "The first rule of the kitchen is",
)
HOT = 2.0  # the highest temperature that every engine takes
MAX_AT_ONCE = 32  # requests that `Probe.replies` has in the engine together
POLL_SECONDS = 0.005


@dataclass
class Probe:
    """An engine under test, with what the checks must know of its model."""

    engine: Engine
    encode: Callable[[str], list[int]]  # as for a prompt, so with any BOS token
    decode: Callable[[list[int]], str]
    eos_token_ids: tuple[int, ...]
    tolerance: float  # how far rounding may move a logprob between two runs
    timeout: float  # seconds to wait for a reply
    patience: float  # seconds to wait for aborted work to stop
    # Checks to skip, by name, each with the reason. Other checks do not rely on a feature named here.
    excused: Mapping[str, str] = field(default_factory=dict)
    # Whether work is still running behind the engine's interface, for a caller that can see there.
    backend_is_busy: Callable[[], bool] = lambda: False
    engine_lost: bool = field(default=False, init=False)  # it has died, or let a request time out

    @property
    def description(self) -> Description:
        return self.engine.description

    def honours(self, feature: Feature) -> bool:
        return feature in self.description.features and feature not in self.excused

    def skip_without(self, feature: Feature) -> None:
        if feature not in self.description.features:
            remedy = self.description.remedies.get(feature, "")
            raise CheckSkipped(f"The engine does not offer {feature}. {remedy}".rstrip())

    def request(
        self,
        max_tokens: int,
        *,
        prompt: str = PROMPTS[0],
        constraint: Constraint | None = None,
        **options: Any,
    ) -> Request:
        """A request that is greedy and ends on the model's EOS, unless the sampling `options` differ."""
        options.setdefault("temperature", 0.0)
        options.setdefault("eos_token_ids", self.eos_token_ids)
        prompt_ids = self.encode(prompt)
        needed = len(prompt_ids) + max_tokens
        if needed > self.description.context_length:
            raise CheckSkipped(f"The check needs a context of {needed} tokens. Raise --max-model-len.")
        return Request(prompt_ids, Sampling(max_tokens, **options), constraint, prompt_text=prompt)

    def full_request(self, max_tokens: int, **options: Any) -> Request:
        """A request that runs to `max_tokens`, as far as the engine can be made to."""
        return self.request(max_tokens, eos_token_ids=(), ignore_eos=self.honours("ignore_eos"), **options)

    async def reply(self, request: Request) -> Step:
        """Run a request to its end, and validate what comes back."""
        original = copy.deepcopy(request)
        try:
            reply = await asyncio.wait_for(collect(self.engine.generate(request)), self.timeout)
        except asyncio.TimeoutError:
            raise CheckTimedOut(f"A request did not finish within {self.timeout:g} s.") from None
        require(request == original, "The engine modified a request.")
        validate(reply, request, self.description)
        return reply

    async def replies(self, requests: Iterable[Request]) -> list[Step]:
        """Run requests together. All have ended when this returns or raises."""
        slots = asyncio.Semaphore(min(self.description.max_batch_size, MAX_AT_ONCE))

        async def run(request: Request) -> Step:
            async with slots:
                return await self.reply(request)

        # Building a request may skip the check, so all are built before any is started.
        tasks = [asyncio.create_task(run(request)) for request in list(requests)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def tokens(self, request: Request, reply: Step) -> list[int]:
        """The reply's token ids. For a text-level engine they are a guess, made by tokenizing its text."""
        if self.description.text_level:
            return self.encode(f"{request.prompt_text}{reply.text}")[len(request.prompt_ids) :]
        return reply.token_ids

    def ordinary_token(self) -> int:
        """A token that is not special, and that no model writes several times after one of `PROMPTS`."""
        # Some tokenizers add a token at each end, so this one is taken from the middle.
        ids = self.encode("z z z z z")
        return ids[len(ids) // 2]

    async def wait_until(self, condition: Callable[[], object], seconds: float, complaint: str) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while not condition():
            if loop.time() > deadline:
                raise CheckFailed(f"After {seconds:g} s, {complaint}.")
            await asyncio.sleep(POLL_SECONDS)

    async def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            report = self.engine.report()
            return report.running == report.waiting == 0 and not self.backend_is_busy()

        await self.wait_until(is_idle, self.patience, "the engine still works on requests that have ended")
        require(self.engine.report().alive, "The engine reports that it is not alive.")


def output(reply: Step) -> tuple[int, ...] | str:
    """What the engine wrote, in a form that can be compared and counted."""
    return tuple(reply.token_ids) or reply.text
