"""Checks of where an output ends: `max_tokens`, EOS, stop ids, `ignore_eos` and `min_tokens`.

`replies.validate` already fails any token-level reply that runs past an ending id, or stops without one.
The work here is to bring an ending id about, on a model of which nothing is known.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from engine.checks.errors import CheckFailed, CheckSkipped, require
from engine.checks.probe import PROMPTS, Probe
from engine.protocol import Request

LIMIT = 6  # tokens; each ending that is brought about comes well before it


async def check_max_tokens(probe: Probe) -> str:
    for limit in (1, 5):
        request = probe.full_request(limit)
        reply = await probe.reply(request)
        # Text may tokenize into more tokens than the model wrote it in.
        count = len(probe.tokens(request, reply))
        require(count <= 3 * limit + 1, f"With max_tokens {limit}, the text came to {count} tokens.")
    return "Outputs ended at limits of 1 and 5 tokens."


async def check_eos(probe: Probe) -> str:
    if not probe.eos_token_ids:
        raise CheckSkipped("The model names no EOS token.")
    if not _can_force_tokens(probe):
        raise CheckSkipped("The model can be made to write its EOS token only with logit_bias.")
    for token in probe.eos_token_ids:
        reply = await probe.reply(probe.request(LIMIT, logit_bias={token: 100.0}))
        if reply.finish != "stop":
            raise CheckSkipped(f"logit_bias did not make the model write the EOS id {token}.")
    return f"Each EOS id ended the output: {', '.join(map(str, probe.eos_token_ids))}."


async def check_stop_token_ids(probe: Probe) -> str:
    await _require_stop(probe, "a stop id", "stop_token_ids")
    await _require_stop(probe, "a second EOS id", "eos_token_ids")
    await _require_stop(probe, "a stop id at max_tokens", "stop_token_ids", at_limit=True)
    if probe.honours("ignore_eos"):
        await _require_stop(probe, "a stop id under ignore_eos", "stop_token_ids", ignore_eos=True)
    return "A stop id ended the output, with the finish reason 'stop'."


async def check_ignore_eos(probe: Probe) -> str:
    request = await _request_that_ends_early(probe)
    reply = await probe.reply(_with(request, ignore_eos=True))
    require(reply.finish == "length", "The output stopped at EOS all the same.")
    return f"An output that ends at EOS went on to its limit of {LIMIT} tokens."


async def check_min_tokens(probe: Probe) -> str:
    request = await _request_that_ends_early(probe)
    reply = await probe.reply(_with(request, min_tokens=LIMIT))
    require(reply.finish == "length", f"With min_tokens {LIMIT}, the output stopped before that.")
    eos = request.sampling.eos_token_ids[0]
    require(eos not in reply.token_ids, f"With min_tokens {LIMIT}, the EOS id {eos} was still sampled.")
    if not request.sampling.logit_bias:
        return f"An output that ends early went on to {LIMIT} tokens."

    # The model writes EOS as soon as it may, which shows exactly where the minimum lies.
    reply = await probe.reply(_with(request, min_tokens=3))
    count = len(reply.token_ids)
    require(count == 4, f"With min_tokens 3 and EOS forced, {count} tokens came, and not 3 and EOS.")
    return "A forced EOS was held back for exactly 3 tokens."


async def _require_stop(
    probe: Probe, what: str, field: str, *, at_limit: bool = False, ignore_eos: bool = False
) -> None:
    """Add a token that the model is about to write to the sampling `field`, and see it end the output."""
    async for prompt, tokens in _greedy_starts(probe):
        request = probe.request(LIMIT, prompt=prompt, ignore_eos=ignore_eos)
        ending = tokens[-1]
        request = _with(request, **{field: (*getattr(request.sampling, field), ending)})
        if at_limit:
            request = _with(request, max_tokens=tokens.index(ending) + 1)
        reply = await probe.reply(request)
        if reply.finish == "stop":
            return
    raise CheckFailed(f"On none of {len(PROMPTS)} prompts did {what} give the finish reason 'stop'.")


async def _request_that_ends_early(probe: Probe) -> Request:
    """A request that has been seen to stop at its first EOS id, before `LIMIT`."""
    if probe.eos_token_ids and _can_force_tokens(probe):
        request = probe.request(LIMIT, logit_bias={probe.eos_token_ids[0]: 100.0})
        if (await probe.reply(request)).finish == "stop":
            return request
    # The model's own EOS cannot be forced, so a token that it writes anyway is named as EOS.
    async for prompt, tokens in _greedy_starts(probe):
        request = probe.request(LIMIT, prompt=prompt, eos_token_ids=(tokens[-1],))
        if (await probe.reply(request)).finish == "stop":
            return request
    raise CheckSkipped("No output could be made to end early, so there was no ending to hold back.")


async def _greedy_starts(probe: Probe) -> AsyncIterator[tuple[str, list[int]]]:
    """Each prompt with the first tokens of its greedy output. A later run may round its way to others."""
    for prompt in PROMPTS:
        request = probe.request(LIMIT, prompt=prompt)
        reply = await probe.reply(request)
        tokens = probe.tokens(request, reply)
        if reply.finish == "length" and tokens:
            yield prompt, tokens[:2]


def _can_force_tokens(probe: Probe) -> bool:
    return probe.honours("logit_bias") and not probe.description.text_level


def _with(request: Request, **options: Any) -> Request:
    return replace(request, sampling=replace(request.sampling, **options))
