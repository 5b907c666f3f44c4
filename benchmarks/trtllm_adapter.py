"""The TensorRT-LLM adapter's CPU per token at several output lengths, over the stand-in.

    python -m benchmarks.trtllm_adapter

Every thread is timed but those that run the stand-in's toy model. "bare" iterates over the stand-in's
results with no adapter: that part is the library's, and the real one's will differ.
"""

from __future__ import annotations

import argparse
import asyncio
import statistics
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from engine.protocol import Engine, Request
from tests.support.trtllm_standin import rig
from tests.support.trtllm_standin.activate import PROFILES, standin

STREAMS = 32
LENGTHS = (128, 1024, 8192)


async def through_adapter(engine: Engine, request: Request) -> int:
    """Takes each step as it comes, as the frontend does."""
    done = asyncio.Event()
    tokens = 0

    def take() -> None:
        nonlocal tokens
        if stream.ended:
            done.set()
        step = stream.take()
        if step:
            tokens += len(step.token_ids)

    with engine.generate(request) as stream:
        stream.on_ready = take
        await done.wait()
    return tokens


async def bare(library: Any, llm: Any, length: int) -> int:
    params = library.SamplingParams(max_tokens=length, end_id=rig.EOS, ignore_eos=True, detokenize=False)
    result = await llm.generate_async(rig.PROMPT, params, streaming=True)
    return len(result.outputs[0].token_ids)


def cpu_seconds() -> float:
    """The process's CPU time, less that of the stand-in's workers."""
    seconds = time.process_time()
    for thread in threading.enumerate():
        if thread.name == "standin-worker" and thread.ident:
            seconds -= time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return seconds


async def microseconds_per_token(read: Callable[[], Awaitable[int]], length: int, repeats: int) -> float:
    samples = []
    for _ in range(repeats):
        began = cpu_seconds()
        counts = await asyncio.gather(*(read() for _ in range(STREAMS)))
        samples.append((cpu_seconds() - began) / sum(counts) * 1e6)
        if set(counts) != {length}:
            raise SystemExit(f"Expected {length} tokens from each stream, but got {sorted(set(counts))}.")
    return statistics.median(samples)


async def measure(library: Any, model: str, lengths: list[int], repeats: int) -> None:
    context_length = max(lengths) + len(rig.PROMPT)
    engine = rig.load(model, context_length=context_length)
    llm = library.LLM(model, max_seq_len=context_length)

    async def row(length: int) -> list[float]:
        plain = rig.request(length, ignore_eos=True)
        scored = rig.request(length, ignore_eos=True, logprobs=5)
        readers: list[Callable[[], Awaitable[int]]] = [
            lambda: bare(library, llm, length),
            lambda: through_adapter(engine, plain),
            lambda: through_adapter(engine, scored),
        ]
        return [await microseconds_per_token(read, length, repeats) for read in readers]

    print(f"CPU microseconds per token; {STREAMS} streams, one token a step, median of {repeats}")
    print(f"{'tokens':>8}{'bare':>12}{'adapter':>12}{'5 logprobs':>12}")
    try:
        for length in lengths:
            costs = "".join(f"{cost:>12.2f}" for cost in await row(length))
            print(f"{length:>8}{costs}", flush=True)
    finally:
        llm.shutdown()
        await engine.close()


def main() -> None:
    import uvloop

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--profile", choices=PROFILES, default=PROFILES[-1])
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, standin(args.profile, step_ms=0.2, even=1) as library:
        uvloop.run(measure(library, rig.write_model(Path(folder)), args.lengths, args.repeats))


if __name__ == "__main__":
    main()
