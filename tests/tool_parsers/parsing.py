"""What the parser's tests and fuzzer share: the cases, and a run that checks the shape of the events."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from engine.constraints.tidy import tidy_schema
from tool_parsers import Arguments, CallEnd, CallStart, OutputParser, Reasoning, Text, Tool, choose_syntax
from tool_parsers.formats import SIGNS
from tool_parsers.output import merged

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text("utf-8").splitlines()]
# These differ from another named format only in their markers, so the costly tests leave them out.
LOOKALIKES = ("granite", "hunyuan_a13b", "phi4_mini_json", "lfm2", "longcat", "ernie45", "ernie55", "step3")


def _written_forms():
    """A template for each form that can be asked for, by a label such as mistral-2."""
    templates, forms = {}, []
    for name, form, signs in SIGNS:
        if (name, form) not in forms and name not in LOOKALIKES:
            forms.append((name, form))
            count = sum(other == name for other, _ in forms)
            templates[name if count == 1 else f"{name}-{count}"] = " ".join(signs)
    return templates


WRITTEN = _written_forms()


def syntax_for(label, reasoning="auto"):
    return choose_syntax(WRITTEN[label], (), "auto", reasoning)


@dataclass
class Parsed:
    events: list
    complete: bool
    spans: list
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    sources: list = field(default_factory=list)  # where each run of text or of reasoning came from


def case_setup(case):
    syntax = choose_syntax(None, (), case["format"], "think" if case["reasoning"] else "auto")
    functions = [tool["function"] for tool in case["tools"] or ()]
    tools = [Tool(f["name"], f.get("description"), tidy_schema(f.get("parameters") or {})) for f in functions]
    return syntax, tools, "<think>\n" if case["reasoning"] == "think_open" else ""


def exact(value):
    """Compares with strict types, where `==` takes True for 1."""
    return json.dumps(value, sort_keys=True)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def parse(syntax, tools, prompt_tail, pieces, cut_short=False):
    parser = OutputParser(syntax, tools, prompt_tail)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut_short)
    parsed = Parsed(merged(events), parser.calls_complete, parser.reasoning_spans)
    assert all(event.text.encode() for event in events if hasattr(event, "text"))
    remaining = iter(parsed.events)
    for event in remaining:
        if isinstance(event, Text):
            parsed.content += event.text
        elif isinstance(event, Reasoning):
            parsed.reasoning += event.text
        else:
            arguments, end, index = next(remaining), next(remaining), len(parsed.calls)
            assert (type(event), type(arguments), end) == (CallStart, Arguments, CallEnd(index))
            assert event.index == arguments.index == index
            assert event.name
            value = json.loads(arguments.text, parse_constant=_refuse)
            assert isinstance(value, dict)
            json.dumps(
                [value, event.name, event.id], ensure_ascii=False
            ).encode()  # raises on a lone surrogate
            parsed.calls.append((event.name, value))
    offsets = [0, *(offset for span in parsed.spans for offset in span), sum(map(len, pieces))]
    assert offsets == sorted(offsets)
    parsed.sources = [(one.start, one.end) for one in parsed.events if isinstance(one, Text | Reasoning)]
    assert all(0 <= start < end <= offsets[-1] for start, end in parsed.sources)
    return parsed


def random_pieces(text, rng, longest=9):
    pieces, at = [], 0
    while at < len(text):
        pieces.append(text[at : (at := at + rng.randint(0, longest))])
    return pieces


def parse_every_way(syntax, tools, prompt_tail, text, rng, cut_short=False):
    whole = parse(syntax, tools, prompt_tail, [text], cut_short)
    assert parse(syntax, tools, prompt_tail, text, cut_short) == whole
    assert parse(syntax, tools, prompt_tail, random_pieces(text, rng), cut_short) == whole
    return whole
