"""The embedded engine's speed on an idle machine and beside one busy process, for each way of waiting.

    python -m benchmarks.busy
    python -m benchmarks.busy --also GOMP_SPINCOUNT=10000 --also OMP_NUM_THREADS=1

Each setting gets its own server, and the servers take turns. Each run's figures go to standard error, and
the table holds their medians. Run nothing else meanwhile. Linux only.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvloop

from benchmarks import servers
from benchmarks.scenarios import complete
from benchmarks.sse_load import Server
from engine.openmp import WAIT_VARIABLES

OPENMP_DEFAULT = "OpenMP's default"
# Each setting's environment variables. GNU's runtime spins 300,000 times when no policy is set, and giving
# that count keeps our own policy from being applied.
SETTINGS = {"Our default": [], OPENMP_DEFAULT: ["GOMP_SPINCOUNT=300000"]}
RUN_SECONDS = 3.0
TRIAL_TOKENS = 2


def tokens_per_second(server: Server) -> float:
    """One request with a prompt of one token. A short trial sizes it, since speeds differ fifty-fold."""
    trial_rate = TRIAL_TOKENS / uvloop.run(complete(server, 1, 1, TRIAL_TOKENS))
    tokens = max(TRIAL_TOKENS, round(trial_rate * RUN_SECONDS))
    return tokens / uvloop.run(complete(server, 1, 1, tokens))


@contextmanager
def busy_process() -> Iterator[None]:
    """A process that keeps one core busy. It also ends if this one is killed."""
    program = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=5, help="for each figure (default: 5)")
    parser.add_argument(
        "--also", action="append", default=[], metavar="'NAME=VALUE ...'", help="another setting to measure"
    )
    args = parser.parse_args()
    settings = SETTINGS | {f"`{variables}`": variables.split() for variables in args.also}
    for name in WAIT_VARIABLES:
        os.environ.pop(name, None)

    idle: dict[str, list[float]] = {name: [] for name in settings}
    busy: dict[str, list[float]] = {name: [] for name in settings}
    with ExitStack() as stack:
        running = {}
        for name, variables in settings.items():
            starting = servers.ours("--engine", "embedded", "--device", "cpu", prefix=["env", *variables])
            running[name] = stack.enter_context(starting)
            uvloop.run(complete(running[name], 1, 1, TRIAL_TOKENS))  # to warm it up
        for _ in range(args.runs):
            for name, server in running.items():
                idle[name].append(tokens_per_second(server))
            with busy_process():
                for name, server in running.items():
                    busy[name].append(tokens_per_second(server))
            for name in settings:
                print(f"{name}: {idle[name][-1]:.3g} idle, {busy[name][-1]:.3g} busy", file=sys.stderr)

    print("| Setting | Idle, tokens/s | Busy, tokens/s | Busy / idle | Idle / OpenMP's default |")
    print("|---|--:|--:|--:|--:|")
    baseline = statistics.median(idle[OPENMP_DEFAULT])
    for name in settings:
        idle_rate = statistics.median(idle[name])
        busy_rate = statistics.median(busy[name])
        ratios = f"{busy_rate / idle_rate:.2f} | {idle_rate / baseline:.2f}"
        print(f"| {name} | {idle_rate:.3g} | {busy_rate:.3g} | {ratios} |")


if __name__ == "__main__":
    main()
