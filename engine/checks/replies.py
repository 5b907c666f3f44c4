"""Reading a whole reply, and what holds for every reply, whatever the model and the options."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.checks.errors import require
from engine.protocol import Description, Request, Step, TokenLogprobs
from engine.stream import Stream

# Logprobs at one position come from one forward pass, so they differ only by their own rounding.
ROUNDING = 1e-3
# Each probability may have been rounded up to the next bfloat16.
MAX_TOTAL_PROBABILITY = 1.05


async def collect(stream: Stream) -> Step:
    """Read a stream to its end, and return its steps as one."""
    with stream:
        steps = [step async for step in stream]
    require(steps and steps[-1].finish in ("stop", "length"), "A reply ended with no finish reason.")

    reply = Step([], steps[-1].finish)
    reply.prompt_logprobs = steps[0].prompt_logprobs
    reply.cached_tokens = steps[0].cached_tokens
    for step in steps[1:]:
        require(not step.prompt_logprobs, "Prompt logprobs came after the first step.")
        require(not step.cached_tokens, "The count of cached tokens came after the first step.")

    logprobs: list[TokenLogprobs] = []
    for step in steps:
        reply.token_ids += step.token_ids
        reply.text += step.text
        logprobs += step.logprobs or []
    reply.logprobs = logprobs or None
    return reply


def validate(reply: Step, request: Request, description: Description) -> None:
    """Raise `CheckFailed` unless the reply is well formed for this request."""
    prompt_ids = request.prompt_ids
    require(
        0 <= reply.cached_tokens <= len(prompt_ids),
        f"{reply.cached_tokens} tokens were reported as cached, of a prompt of {len(prompt_ids)}.",
    )
    if description.text_level:
        require(not reply.token_ids, "A text-level engine gave token ids.")
        return
    require(not reply.text, "A token-level engine gave text.")
    for token in reply.token_ids:
        in_vocabulary = type(token) is int and 0 <= token < description.vocab_size
        require(in_vocabulary, f"The output holds {token!r}, which is not a token id of this model.")
    _validate_ending(reply, request)
    _validate_logprobs("logprobs", reply.logprobs, reply.token_ids, request.sampling.logprobs)
    _validate_logprobs(
        "prompt logprobs", reply.prompt_logprobs, prompt_ids[1:], request.sampling.prompt_logprobs
    )


def _validate_ending(reply: Step, request: Request) -> None:
    sampling = request.sampling
    ids = reply.token_ids
    require(
        1 <= len(ids) <= sampling.max_tokens,
        f"{len(ids)} tokens came, with max_tokens {sampling.max_tokens}.",
    )
    for token in ids[sampling.min_tokens : -1]:
        require(token not in sampling.ending_ids, f"The output went on after the ending id {token}.")

    if reply.finish == "stop":
        require(ids[-1] in sampling.ending_ids, f"The output stopped on {ids[-1]}, which is no ending id.")
        return
    require(
        len(ids) == sampling.max_tokens,
        f"The finish reason is 'length' after {len(ids)} tokens, with max_tokens {sampling.max_tokens}.",
    )
    if len(ids) > sampling.min_tokens:
        require(
            ids[-1] not in sampling.ending_ids,
            f"The output ends on the ending id {ids[-1]}, yet the finish reason is 'length'.",
        )


def _validate_logprobs(
    what: str, entries: list[TokenLogprobs] | None, ids: Sequence[int], alternatives: int | None
) -> None:
    entries = entries or []
    if alternatives is None:
        require(not entries, f"The engine gave {what} that were not asked for.")
        return
    require(len(entries) == len(ids), f"The engine gave {len(entries)} {what} for {len(ids)} tokens.")
    for token, entry in zip(ids, entries, strict=True):
        _validate_position(token, entry, alternatives)


def _validate_position(token: int, entry: TokenLogprobs, alternatives: int) -> None:
    top = dict(entry.top)
    values = list(top.values())
    require(
        len(top) == len(entry.top) == alternatives,
        f"{alternatives} alternatives were asked for, and {len(top)} different ones came.",
    )
    for value in (entry.logprob, *values):
        is_logprob = isinstance(value, float) and -math.inf < value <= ROUNDING
        require(is_logprob, f"{value!r} is not a log-probability.")
    require(values == sorted(values, reverse=True), "The alternatives are not in order of likelihood.")

    total = sum(math.exp(value) for value in values)
    require(total <= MAX_TOTAL_PROBABILITY, f"The alternatives' probabilities add up to {total:.2f}.")
    if token in top:
        require(
            abs(entry.logprob - top[token]) <= ROUNDING,
            f"Token {token} has the logprob {entry.logprob:.4f}, and {top[token]:.4f} as an alternative.",
        )
