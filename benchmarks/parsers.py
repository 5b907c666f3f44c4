"""Shows that parsing is linear: `python -m benchmarks.parsers`.

Times one string argument of 100 kB and of 1 MB in every format, fed four characters at a time, and then the
cost of one token that holds nothing special. Times are CPU time, the best of several runs.
"""

import argparse
import time
from collections.abc import Sequence

from tool_parsers import Arguments, OutputParser, Syntax, Tool, choose_syntax
from tool_parsers.formats import FAMILIES
from tool_parsers.writing import write_calls

CODE = 'if (a[i] < b && s != "x\\n") { print(\'<p>é</p>\', d["key"]); }\n    return total + 1;\n'
TOOLS = [Tool("write_file", parameters={"type": "object", "properties": {"text": {"type": "string"}}})]
MAX_RATIO = 12
TOKENS = 200_000


def seconds(syntax: Syntax, pieces: Sequence[str], prompt_tail: str = "") -> float:
    parser = OutputParser(syntax, TOOLS, prompt_tail)
    start = time.process_time()
    for piece in pieces:
        parser.feed(piece)
    parser.finish(False)
    return time.process_time() - start


def call_pieces(syntax: Syntax, size: int) -> list[str]:
    text = write_calls(syntax.form, [("write_file", {"text": (CODE * (size // len(CODE) + 1))[:size]})])
    pieces = [text[at : at + 4] for at in range(0, len(text), 4)]
    parser = OutputParser(syntax, TOOLS, "")
    streamed = sum(len(event.text) for event in parser.feed(text) if isinstance(event, Arguments))
    if streamed < size or not parser.calls_complete:
        raise SystemExit(f"{syntax.name} did not parse the call that is being timed")
    return pieces


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--runs", type=int, default=3)
    runs = range(options.parse_args().runs)
    print("| Format | 100 kB (ms) | 1 MB (ms) | Ratio |\n|---|--:|--:|--:|")
    worst = 0.0
    for name in FAMILIES:
        syntax = choose_syntax(None, (), name)
        calls = call_pieces(syntax, 100_000), call_pieces(syntax, 1_000_000)
        # The small call is repeated so that both timings are as long, and as exposed to noise.
        timings = [
            (sum(seconds(syntax, calls[0]) for _ in range(10)) / 10, seconds(syntax, calls[1])) for _ in runs
        ]
        small, large = map(min, zip(*timings, strict=True))
        worst = max(worst, large / small)
        print(f"| {name} | {small * 1e3:.0f} | {large * 1e3:.0f} | {large / small:.1f} |", flush=True)

    print("\n| One plain token of | µs |\n|---|--:|")
    for kind, name, start in (
        ("text", "hermes", "Hello"),
        ("reasoning", "hermes", "<think>"),
        ("a JSON string", "hermes", '<tool_call>{"name": "write_file", "arguments": {"text": "'),
        ("a tagged string", "qwen3_coder", "<tool_call><function=write_file><parameter=text>"),
    ):
        syntax = choose_syntax(None, (), name, "think")
        best = min(seconds(syntax, [start] + [" word"] * TOKENS) for _ in runs)
        print(f"| {kind} | {best / TOKENS * 1e6:.2f} |")
    if worst > MAX_RATIO:
        raise SystemExit(f"Not linear: a ratio of {worst:.1f} is over {MAX_RATIO}.")


if __name__ == "__main__":
    main()
