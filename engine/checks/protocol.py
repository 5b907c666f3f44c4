"""Checks of the protocol's promises that hold whatever features an engine claims."""

from __future__ import annotations

import asyncio
import pickle
from dataclasses import replace
from typing import Any, get_args

from engine.checks.aborts import long_request, wait_for_output
from engine.checks.errors import CheckFailed, require
from engine.checks.probe import Probe
from engine.checks.replies import collect, validate
from engine.errors import EngineUnavailable
from engine.protocol import Feature


async def check_one_token_prompt(probe: Probe) -> str:
    options: dict[str, Any] = {}
    if "prompt_logprobs" in probe.description.features:
        options["prompt_logprobs"] = 0
    request = probe.request(2, prompt="The", **options)
    await probe.reply(replace(request, prompt_ids=request.prompt_ids[:1]))
    return "It was answered."


async def check_options_together(probe: Probe) -> str:
    options = _claimed_options(probe)
    await probe.reply(probe.request(3, temperature=0.7, **options))
    return f"One request took all {len(options)} sampling options that the engine offers."


async def check_plain_data(probe: Probe) -> str:
    """What crosses the protocol must survive the way to a child process."""
    description = probe.description
    report = probe.engine.report()
    require(description.features <= set(get_args(Feature)), f"Unknown features: {description.features}.")
    require(description.max_batch_size >= 1, f"The batch size is {description.max_batch_size}.")
    require(report.alive and min(report.kv_used_tokens, report.kv_capacity_tokens) >= 0, f"It says {report}.")
    request = probe.request(3, **_claimed_options(probe))
    for value in (description, report, request, await probe.reply(request)):
        require(pickle.loads(pickle.dumps(value)) == value, f"Pickling changes {value}.")
    return "The description, a report, a request and its reply survive pickling."


async def check_late_reader(probe: Probe) -> str:
    request = probe.request(5)
    if "logprobs" in probe.description.features:
        request = probe.request(5, logprobs=1)
    with probe.engine.generate(request) as stream:
        await probe.wait_until(lambda: stream.ended, probe.timeout, "an unread request has not finished")
        reply = stream.take()
        if reply is None or reply.finish is None:
            raise CheckFailed(f"A late reader got {reply}, and not the whole reply.")
        require(stream.take() is None, "A step came after the last one.")
    validate(reply, request, probe.description)
    return "A reply that nobody read waited whole."


async def check_overfull_batch(probe: Probe) -> str:
    count = probe.description.max_batch_size + 3
    requests = [probe.request(1 + number % 3, prompt=f"Chapter {number}. It") for number in range(count)]
    await asyncio.gather(*(probe.reply(request) for request in requests))
    await probe.wait_until_idle()
    return f"All of {count} requests finished."


async def check_close(probe: Probe) -> str:
    """This closes the engine, so it must be the last check."""
    engine = probe.engine
    running = engine.generate(long_request(probe))
    await wait_for_output(probe, running, 1)
    fresh = engine.generate(long_request(probe))
    unfinished = [stream for stream in (running, fresh) if not stream.ended]
    await engine.close()
    await engine.close()

    for stream in [*unfinished, engine.generate(probe.request(4))]:
        try:
            await asyncio.wait_for(collect(stream), probe.patience)
        except EngineUnavailable:
            continue
        except asyncio.TimeoutError:
            raise CheckFailed("A stream stayed open on a closed engine.") from None
        raise CheckFailed("A request finished on a closed engine.")
    report = engine.report()
    require(not report.alive and not report.recovers, f"A closed engine says {report}.")
    return "Closing failed the open streams and a later one."


def _claimed_options(probe: Probe) -> dict[str, Any]:
    token = probe.ordinary_token()
    options = {
        "top_p": 0.9,
        "top_k": 20,
        "min_p": 0.05,
        "seed": 2**63 - 1,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
        "min_tokens": 2,
        "logit_bias": {token: -5.0},
        "logprobs": 1,
        "prompt_logprobs": 1,
        "stop_token_ids": (token,),
        "ignore_eos": True,
    }
    return {name: value for name, value in options.items() if name in probe.description.features}
