"""Checks that leaving a stream stops its work, and no other."""

from __future__ import annotations

from contextlib import ExitStack

from engine.checks.errors import CheckFailed, CheckSkipped
from engine.checks.probe import Probe
from engine.checks.replies import collect, validate
from engine.protocol import Request
from engine.stream import Stream

LONG = 8192  # tokens, if the context holds them: far more than an engine writes while an abort takes effect
MAX_SLOTS = 4096  # a larger batch is not filled


async def check_abort(probe: Probe) -> str:
    """Fill every slot with a long request, abort all but one, and see a newcomer get a slot.

    The request that stays is the clock. Had the others gone on, they would hold their slots until it
    ends too. So the check does not depend on the engine's speed, nor only on what the engine reports.
    """
    slots = probe.description.max_batch_size
    if not 2 <= slots <= MAX_SLOTS:
        raise CheckSkipped(f"The check needs a --max-batch-size from 2 to {MAX_SLOTS}.")
    request = long_request(probe)
    with probe.engine.generate(request) as clock:
        with ExitStack() as leavers:
            for _ in range(slots - 1):
                leavers.enter_context(probe.engine.generate(request))
            await wait_for_output(probe, clock, 4)
        had_time = clock.backlog < request.sampling.max_tokens // 2 and not clock.ended

        with probe.engine.generate(probe.request(1)) as newcomer:
            complaint = "the aborted requests still hold their slots"
            await probe.wait_until(lambda: newcomer.ended, probe.patience, complaint)
            in_time = not clock.ended
            await collect(newcomer)  # raises its failure, if it failed
        if not in_time:
            reply = await collect(clock)
            if not had_time or reply.finish == "stop":
                raise CheckSkipped("The outputs ended too soon for an abort to show.")
            raise CheckFailed("Aborted requests held their slots until their outputs were complete.")
    await probe.wait_until_idle()
    return f"In a full batch of {slots}, aborting made room for a new request."


async def check_abort_spares_others(probe: Probe) -> str:
    """The outputs are short, since a remote server that cannot abort will write them to their end."""
    request = probe.full_request(12)
    with probe.engine.generate(probe.full_request(48)) as leaver, probe.engine.generate(request) as stayer:
        await wait_for_output(probe, leaver, 1)
        leaver.close()
        await probe.wait_until(lambda: stayer.ended, probe.timeout, "the other request has not finished")
        validate(await collect(stayer), request, probe.description)
    await probe.wait_until_idle()
    return "A request finished while the one beside it was aborted."


async def check_abort_while_queued(probe: Probe) -> str:
    request = long_request(probe)
    probe.engine.generate(request).close()  # before the engine has had a turn
    with ExitStack() as leavers:
        count = probe.description.max_batch_size + 2
        streams = [leavers.enter_context(probe.engine.generate(request)) for _ in range(count)]
        await probe.wait_until(
            lambda: any(stream.backlog for stream in streams), probe.timeout, "no output has come"
        )
    await probe.wait_until_idle()
    await probe.reply(probe.request(1))
    return "Requests that were aborted in the queue did not run."


def long_request(probe: Probe) -> Request:
    room = probe.description.context_length - len(probe.request(1).prompt_ids)
    return probe.full_request(min(room, LONG))


async def wait_for_output(probe: Probe, stream: Stream, count: int) -> None:
    await probe.wait_until(
        lambda: stream.ended or stream.backlog >= count, probe.timeout, "no output has come"
    )
