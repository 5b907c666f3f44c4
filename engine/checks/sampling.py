"""Checks of how tokens are chosen: temperature, seed, filters, penalties and bias."""

from __future__ import annotations

from collections import Counter
from typing import Any

from engine.checks.errors import CheckFailed, CheckSkipped, require
from engine.checks.probe import HOT, PROMPTS, Probe, output
from engine.protocol import Feature

DRAWS = 32  # first tokens that are sampled, to count how many different ones come
# A narrow filter leaves one or two tokens. Ties and rounding may let in a few more.
FEW = 5
MANY = 9  # without a filter this many must come, or seeing `FEW` would prove nothing

SEEDS = (0, 1, 2**63 - 1, 3, 4, 5, 6, 7, 8, 9, 10, 11)
SEEDS_TO_REPEAT = 2

PENALTY_TOKENS = 20
PENALTY_LEAD = 3  # prompts on which a penalty must work, beyond those on which it seems to work backwards
PENALTY_MARGIN = 2  # a smaller difference in repeated tokens is taken for chance


async def check_temperature(probe: Probe) -> str:
    """Fails an engine that is always greedy, or that gives every request the same random numbers."""
    _, variety = await _most_open_prompt(probe)
    require(variety > 2, f"At temperature {HOT:g}, {DRAWS} requests gave only {variety} different tokens.")
    return f"Different tokens in {DRAWS} samples at temperature {HOT:g}: {variety}."


async def check_seed(probe: Probe) -> str:
    """A seed counts if it gives the same sample twice, and no other seed gives that sample."""
    options: dict[str, Any] = {"temperature": HOT}
    if probe.honours("top_k"):
        # Among thousands of nearly equal tokens, the least rounding would move a seeded draw.
        options["top_k"] = 8
    await probe.reply(probe.request(1))  # From here on, every request finds the same prefix cached.

    seeds_by_sample: Counter[object] = Counter()
    repeated = []
    for tried, seed in enumerate(SEEDS, 1):
        request = probe.full_request(5, seed=seed, **options)
        first = output(await probe.reply(request))
        second = output(await probe.reply(request))
        seeds_by_sample.update({first, second})
        if first == second:
            repeated.append(first)
        count = sum(1 for sample in repeated if seeds_by_sample[sample] == 1)
        if count >= SEEDS_TO_REPEAT:
            return f"{count} of {tried} seeds each gave their own sample twice."
    if len(repeated) >= SEEDS_TO_REPEAT:
        raise CheckFailed("Different seeds gave the same sample.")
    raise CheckFailed(f"Only {len(repeated)} of {len(SEEDS)} seeds gave the same sample twice.")


async def check_filter(probe: Probe, name: Feature, narrow: float, narrowest: float) -> str:
    """The `narrow` value must leave few tokens to sample, and the `narrowest` only the greedy one.

    Both are needed, since an adapter may turn the narrowest into greedy decoding and never pass it on.
    """
    prompt, unfiltered = await _most_open_prompt(probe)
    filtered = await _count_first_tokens(probe, prompt, {name: narrow})
    seen = f"Different tokens in {DRAWS} samples: {filtered} with {name}={narrow:g}, {unfiltered} without."
    require(filtered <= FEW, seen)
    if unfiltered < MANY:
        raise CheckSkipped(f"Samples vary too little to show a filter. {seen}")

    options: dict[str, Any] = {name: narrowest}
    for prompt in PROMPTS:
        greedy = await probe.reply(probe.full_request(4, prompt=prompt))
        sampled = await probe.reply(probe.full_request(4, prompt=prompt, temperature=HOT, **options))
        if output(sampled) == output(greedy):
            return seen
    raise CheckFailed(f"{name}={narrowest:g} gave the greedy output on none of {len(PROMPTS)} prompts.")


async def check_penalty(probe: Probe, name: Feature, reward: float, penalty: float) -> str:
    """Output must repeat more of its tokens when that is rewarded than when it is penalized.

    It is not enough that the two outputs differ: rounding alone can do that.
    """
    lead = 0
    total_rewarded = 0
    total_penalized = 0
    for prompt in PROMPTS:
        rewarded, penalized = await _count_repeats(probe, prompt, [{name: reward}, {name: penalty}])
        total_rewarded += rewarded
        total_penalized += penalized
        if rewarded >= penalized + PENALTY_MARGIN:
            lead += 1
        elif rewarded < penalized:
            lead -= 1
        if lead == PENALTY_LEAD:
            break
    seen = f"{total_rewarded} tokens were repeats at {reward:g}, and {total_penalized} at {penalty:g}."
    require(lead == PENALTY_LEAD, f"It made no clear difference: {seen}")
    return seen


async def check_logit_bias(probe: Probe) -> str:
    if probe.description.text_level:
        raise CheckSkipped("The engine gives only text, so its tokens cannot be seen.")
    token = probe.ordinary_token()
    forced = await probe.reply(probe.request(3, logit_bias={token: 100.0}))
    require(
        forced.token_ids == [token] * 3, f"With +100 on token {token}, the output was {forced.token_ids}."
    )

    for prompt in PROMPTS[:2]:
        plain = await probe.reply(probe.request(1, prompt=prompt))
        favourite = plain.token_ids[0]
        banned = await probe.reply(probe.request(1, prompt=prompt, logit_bias={favourite: -100.0}))
        require(banned.token_ids != [favourite], f"With -100 on token {favourite}, it was still chosen.")
    return "+100 forced a token, and -100 banned one."


async def _most_open_prompt(probe: Probe) -> tuple[str, int]:
    """A prompt after which samples vary widely, and how many different first tokens it gave."""
    varieties = {}
    for prompt in PROMPTS[:4]:
        varieties[prompt] = await _count_first_tokens(probe, prompt, {})
        if varieties[prompt] >= MANY:
            break
    best = max(varieties, key=lambda prompt: varieties[prompt])
    return best, varieties[best]


async def _count_first_tokens(probe: Probe, prompt: str, options: dict[str, Any]) -> int:
    requests = [probe.full_request(1, prompt=prompt, temperature=HOT, **options) for _ in range(DRAWS)]
    return len({output(reply) for reply in await probe.replies(requests)})


async def _count_repeats(probe: Probe, prompt: str, settings: list[dict[str, Any]]) -> list[int]:
    """For each setting, how many tokens of the greedy output had come in it before."""
    requests = [probe.full_request(PENALTY_TOKENS, prompt=prompt, **options) for options in settings]
    counts = []
    for request, reply in zip(requests, await probe.replies(requests), strict=True):
        tokens = probe.tokens(request, reply)
        counts.append(len(tokens) - len(set(tokens)))
    return counts
