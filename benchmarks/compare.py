"""Runs this server and a peer by turns, and prints medians, spread and ratios. Linux only.

Run nothing else on the machine meanwhile. The first run installs Dynamo and compiles llama-server.
"""

from __future__ import annotations

import argparse
import json
import resource
import statistics
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import scenarios, servers, sse_load
from benchmarks.sse_load import Result

Load = Callable[[], Coroutine[Any, Any, Result]]
Samples = dict[str, list[float]]
LONG_CONTEXT = ("--max-model-len", 1_000_000)


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: list[float]
    against: str
    theirs: list[float]
    target: float  # for the ratio of the medians
    at_most: bool

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.theirs)

    @property
    def met(self) -> bool:
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target

    def __str__(self) -> str:
        target = f"{'≤' if self.at_most else '≥'} {self.target:g}{'' if self.met else ', **missed**'}"
        theirs = f"{self.against}: {_spread(self.theirs)}"
        return (
            f"| {self.work} | {self.unit} | {_spread(self.ours)} | {theirs} | {self.ratio:.2f} | {target} |"
        )


def _spread(samples: list[float]) -> str:
    middle, low, high = (
        f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        for value in (statistics.median(samples), min(samples), max(samples))
    )
    return middle if len(samples) == 1 else f"{middle} ({low}–{high})"


@dataclass(frozen=True)
class Bench:
    runs: int
    work: Path

    def by_turns(self, *loads: Load) -> list[Samples]:
        samples: list[Samples] = [{} for _ in loads]
        for _ in range(self.runs):
            for load, figures in zip(loads, samples, strict=True):
                for name, value in uvloop.run(load()).items():
                    figures.setdefault(name, []).append(value)
        return samples

    def against_dynamo(self, step_ms: float, scenario: Any, **options: int) -> list[Samples]:
        with servers.replay(step_ms) as us, servers.dynamo(self.work, step_ms) as peer:
            samples = self.by_turns(lambda: scenario(us, **options), lambda: scenario(peer, **options))
        if any(any(figures.get("short_streams", ())) for figures in samples):
            raise sse_load.LoadError("a stream ended early")
        return samples

    def paced(self) -> Iterator[Row]:
        ours, theirs = self.against_dynamo(20, sse_load.tokens, concurrency=64, requests=128)
        if min(ours["events_per_token"]) < 0.98:
            print(f"Note: only {min(ours['events_per_token']):.2f} events a token. Is the machine busy?")
        key = "cpu_us_per_token"
        yield Row("64 streams, 20 ms step", "CPU µs a token", ours[key], "Dynamo", theirs[key], 0.9, True)

    def saturated(self) -> Iterator[Row]:
        ours, theirs = self.against_dynamo(2, sse_load.tokens, concurrency=256, requests=512, max_tokens=1024)
        work, cpu, rate = "256 streams, 2 ms step", "cpu_us_per_token", "tokens_per_s"
        yield Row(work, "CPU µs a token", ours[cpu], "Dynamo", theirs[cpu], 0.5, True)
        yield Row(work, "tokens/s", ours[rate], "Dynamo", theirs[rate], 1.5, False)

    def requests(self) -> Iterator[Row]:
        ours, theirs = self.against_dynamo(0, sse_load.requests)
        work, key = "500-token prompt, one token back", "cpu_ms_per_request"
        yield Row(work, "CPU ms a request", ours[key], "Dynamo", theirs[key], 0.6, True)

    def conversation(self) -> Iterator[Row]:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(servers.MODEL, model_max_length=10**9)

        def length(messages: list[dict[str, str]]) -> int:
            return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

        with servers.replay(0, *LONG_CONTEXT) as us:
            [times] = self.by_turns(lambda: scenarios.next_turn(us, length))
        work, theirs = "Next turn after 100,000 tokens", times["transformers_ms"]
        yield Row(work, "ms to first token", times["ours_ms"], "`apply_chat_template`", theirs, 0.1, True)

    def stall(self) -> Iterator[Row]:
        with servers.replay(20, *LONG_CONTEXT) as us:
            [gaps] = self.by_turns(lambda: sse_load.stall(us))
        if set(gaps["big_status"]) != {200}:
            raise sse_load.LoadError("the big prompt was refused")
        yield Row(
            "1 MB prompt beside streams", "worst gap, ms", gaps["worst_gap_ms"], "the step", [20], 2.5, True
        )

    def parsing(self) -> Iterator[Row]:
        """Plain text runs on a server whose model has no reasoning, so that it meets no parser at all."""
        with tempfile.TemporaryDirectory() as folder:
            script = ("--replay-file", scenarios.write_script(Path(folder) / "script.jsonl"))
            with (
                servers.replay(20, *script) as us,
                servers.replay(20, *script, "--reasoning-parser", "think") as thinker,
            ):
                plain, calls, reasoning = self.by_turns(
                    lambda: scenarios.scripted(us, "content", 128, 128),
                    lambda: scenarios.scripted(us, "tool_calls", 128, 128),
                    lambda: scenarios.scripted(thinker, "reasoning", 128, 128),
                )
        key = "cpu_us_per_token"
        yield Row(
            "Streaming tool arguments", "CPU µs a token", calls[key], "plain text", plain[key], 1.3, True
        )
        yield Row(
            "Streaming reasoning", "CPU µs a token", reasoning[key], "plain text", plain[key], 1.3, True
        )

    def many(self) -> Iterator[Row]:
        with servers.replay(20) as us:
            many, few = self.by_turns(
                lambda: sse_load.tokens(us, 2000, 2000), lambda: sse_load.tokens(us, 200, 200)
            )
        key = "cpu_us_per_token"
        yield Row("2,000 streams, 20 ms step", "CPU µs a token", many[key], "200 streams", few[key], 1, True)
        memory = []
        for _ in range(self.runs):
            with servers.replay(20) as fresh:
                memory.append(uvloop.run(scenarios.memory_per_stream(fresh, 2000))["kb_per_stream"])
        yield Row("2,000 streams, 20 ms step", "kB a stream", memory, "the budget", [100], 1, True)

    def embedded(self) -> Iterator[Row]:
        with (
            servers.ours("--engine", "embedded") as us,
            servers.llama_server(self.work, "q8_0") as q8,
            servers.llama_server(self.work, "f16") as f16,
        ):
            ours, *peers = self.by_turns(*(lambda s=s: scenarios.model_speed(s) for s in (us, q8, f16)))
        works = {"eight": ("8 at once", 1.1), "prefill": ("prefill", 1.3), "alone": ("alone", 0.6)}
        for name, theirs in zip(("llama-server Q8_0", "llama-server F16"), peers, strict=True):
            for key, (work, target) in works.items():
                yield Row(f"Embedded engine, {work}", "tokens/s", ours[key], name, theirs[key], target, False)
        yield Row(
            "Embedded engine, 8 at once",
            "tokens/s",
            ours["eight"],
            "itself, alone",
            ours["alone"],
            2.5,
            False,
        )


PARTS = ("paced", "saturated", "requests", "conversation", "stall", "parsing", "many", "embedded")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--runs", type=int, default=5, help="of each server (default: 5)")
    parser.add_argument("--work", type=Path, default=Path(".tools/peers"), help="where the peers are built")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every sample here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the ratios here, as SVG")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    bench, rows = Bench(args.runs, args.work.resolve()), []
    print("| Work | Unit | Ours | Against | Ratio | Target |\n|---|---|--:|---|--:|---|", flush=True)
    for part in args.parts or PARTS:
        for row in getattr(bench, part)():
            print(row, flush=True)
            rows.append({**asdict(row), "ratio": row.ratio, "met": row.met})
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    if args.plot:
        from benchmarks.plot import draw

        draw(rows, args.plot)


if __name__ == "__main__":
    main()
