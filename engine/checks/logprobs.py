"""Checks of logprobs, and of adapters, whose effect logprobs show best."""

from __future__ import annotations

import uuid
from dataclasses import replace
from statistics import fmean
from typing import Any

from engine.checks.errors import CheckFailed, CheckSkipped, require
from engine.checks.probe import HOT, PROMPTS, Probe, output
from engine.checks.replies import ROUNDING
from engine.protocol import Step

ALTERNATIVES = 5
# An adapter that moves logprobs by less than this has done no more than rounding in float32 does.
NO_EFFECT = 1e-4
ABOVE_NOISE = 3  # an adapter must move the output this many times as far as a second run does


async def check_logprobs(probe: Probe) -> str:
    """Logprobs must be those of the raw logits, which temperature, filters and bias do not change."""
    count = min(ALTERNATIVES, probe.description.max_logprobs)
    distorting: dict[str, Any] = {"temperature": HOT}
    if probe.honours("top_k"):
        distorting["top_k"] = 2

    differences = []
    distributions = set()
    for prompt in PROMPTS[:3]:
        greedy = await probe.reply(probe.full_request(2, prompt=prompt, logprobs=count))
        for entry in greedy.logprobs or []:
            shortfall = entry.top[0][1] - entry.logprob
            require(abs(shortfall) <= ROUNDING, f"A greedy token is {shortfall:.4f} below the likeliest.")
            distributions.add(entry.top)
        distorted = await probe.reply(probe.full_request(1, prompt=prompt, logprobs=count, **distorting))
        differences += _differences(greedy, distorted)
    require(len(distributions) > 1, "The logprobs are the same at every position.")
    moved = fmean(differences)
    _require_close(probe, moved, "Sampling options moved the logprobs")

    if probe.honours("logit_bias"):
        plain = await probe.reply(probe.request(1, logprobs=count))
        token = probe.ordinary_token()
        biased = await probe.reply(probe.request(1, logprobs=count, logit_bias={token: 100.0}))
        _require_close(probe, fmean(_differences(plain, biased)), "logit_bias moved the logprobs")
    return f"Greedy tokens rank first. Sampling options moved the logprobs by {moved:.2g}."


async def check_prompt_logprobs(probe: Probe) -> str:
    """A token must get the same logprob in a prompt as it got when it was generated."""
    probe.skip_without("logprobs")
    differences = []
    for prompt in PROMPTS[:3]:
        request = probe.full_request(4, prompt=prompt, logprobs=0)
        generated = await probe.reply(request)
        scoring = probe.request(1, prompt_logprobs=0)
        scored = await probe.reply(replace(scoring, prompt_ids=request.prompt_ids + generated.token_ids))
        in_prompt = (scored.prompt_logprobs or [])[len(request.prompt_ids) - 1 :]
        for before, after in zip(generated.logprobs or [], in_prompt, strict=True):
            differences.append(abs(before.logprob - after.logprob))
    difference = fmean(differences)
    _require_close(probe, difference, "Tokens' logprobs in a prompt differ from those when generated")
    return f"Tokens score the same in a prompt as when generated, within {difference:.2g}."


async def check_logprob_counts(probe: Probe) -> str:
    """`replies.validate` does the checking. All but the first request may find their prompt cached."""
    counts = sorted({0, 1, probe.description.max_logprobs})
    for count in counts:
        await probe.reply(probe.request(2, logprobs=count))
        if "prompt_logprobs" in probe.description.features:
            await probe.reply(probe.request(2, prompt_logprobs=count))
    return f"As many alternatives came as were asked for: {', '.join(map(str, counts))}."


async def check_adapters(probe: Probe) -> str:
    """Each adapter must move the output further than rounding does between two runs of the base model."""
    names = probe.description.adapters
    if not names:
        raise CheckSkipped("No adapter is loaded. Name some with --lora-modules.")
    base = await _replies_with(probe, None)
    effects = {}
    for name in names:
        effects[name] = _distance(base, await _replies_with(probe, name))
    noise = _distance(base, await _replies_with(probe, None))

    weakest = min(effects, key=lambda name: effects[name])
    if effects[weakest] <= NO_EFFECT:
        raise CheckFailed(f"The adapter {weakest} gives the base model's output.")
    seen = (
        f"{weakest} moved the output by {effects[weakest]:.2g}, and a second run without it by {noise:.2g}."
    )
    if effects[weakest] <= ABOVE_NOISE * noise:
        raise CheckSkipped(f"An adapter's effect cannot be told from rounding: {seen}")
    return f"Each of {len(names)} has an effect. The weakest: {seen}"


async def _replies_with(probe: Probe, adapter: str | None) -> list[Step]:
    """Each request runs alone and with no cached prefix, so that only the adapter differs between calls."""
    replies = []
    for prompt in PROMPTS[:6]:
        if probe.honours("logprobs"):
            count = min(ALTERNATIVES, probe.description.max_logprobs)
            request = probe.full_request(1, prompt=prompt, logprobs=count)
        else:
            request = probe.full_request(24, prompt=prompt)
        replies.append(await probe.reply(replace(request, adapter=adapter, cache_salt=uuid.uuid4().hex)))
    return replies


def _distance(replies: list[Step], others: list[Step]) -> float:
    """The mean over prompts of: 1 for another output, or else the mean difference of the logprobs."""
    distances = []
    for reply, other in zip(replies, others, strict=True):
        if output(reply) != output(other):
            distances.append(1.0)
        elif reply.logprobs:
            distances.append(fmean(_differences(reply, other)))
        else:
            distances.append(0.0)
    return fmean(distances)


def _differences(reply: Step, other: Step) -> list[float]:
    """Between the likeliest first tokens of two replies, rank by rank, since near ties swap their ids."""
    if not reply.logprobs or not other.logprobs:
        raise CheckFailed("The engine gave no logprobs.")
    pairs = zip(reply.logprobs[0].top, other.logprobs[0].top, strict=True)
    return [abs(one - another) for (_, one), (_, another) in pairs]


def _require_close(probe: Probe, mean_difference: float, what: str) -> None:
    allowed = probe.tolerance / 2  # The tolerance is for one logprob, and a mean varies less.
    require(mean_difference <= allowed, f"{what} by {mean_difference:.3g}, and {allowed:g} is allowed.")
