"""Checks a description against the samples: the parser must read them, and the grammar allow them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tool_parsers.description import Keywords, literals
from tool_parsers.events import Arguments, CallStart, Reasoning, Text
from tool_parsers.grammar import output_grammar
from tool_parsers.learning.probes import Probe, Reply
from tool_parsers.learning.samples import Sample, Samples
from tool_parsers.learning.text import on_one_line
from tool_parsers.output import merged
from tool_parsers.parser import OutputParser
from tool_parsers.syntax import Syntax
from tool_parsers.tools import Tool

# Whether a text is a whole output of a structural tag.
Accepts = Callable[[dict[str, Any], str], bool]
Problem = tuple[Probe, str]  # a turn, and what would go wrong with it

_INDENTATION = re.compile(" {2,}")
_MAX_QUOTED = 80  # characters of leaked text in a warning


@dataclass(frozen=True)
class Proof:
    turns: int = 0  # how many samples were checked
    turns_with_calls: int = 0
    problems: tuple[str, ...] = ()  # what will go wrong, one sentence each

    @property
    def result(self) -> Literal["passed", "failed", "untested"]:
        if self.problems:
            return "failed"
        return "passed" if self.turns_with_calls else "untested"


def misreadings(syntax: Syntax, samples: Samples) -> list[Problem]:
    """The samples that do not parse back to their replies."""
    problems = []
    for probe, sample in samples.items():
        problem = _misreading(syntax, sample)
        if problem:
            problems.append((probe, problem))
    return problems


def rejections(syntax: Syntax, samples: Samples, accepts: Accepts) -> Iterator[Problem]:
    """The samples with calls that the grammar of a forced call does not allow."""
    for probe, sample in samples.items():
        if not sample.reply.calls or sample.reply.text:
            continue  # A forced call has no text beside it.
        if probe is Probe.MARKUP and isinstance(syntax.form.body, Keywords):
            continue  # Templates put quotes around a Python string and escape nothing. The grammar is right.
        grammar = output_grammar(
            syntax, sample.prompt, sample.reply.tools, required=True, parallel=True, answer=None
        )
        if not any(accepts(grammar, spelling) for spelling in _spellings(syntax, sample)):
            yield probe, "a forced call would be spelled otherwise than the template spells it"


def sentences(problems: Iterable[Problem]) -> list[str]:
    """One sentence for each thing that goes wrong."""
    turns: dict[str, list[str]] = {}
    for probe, problem in problems:
        turns.setdefault(problem, []).append(probe.value)
    written = []
    for problem, (first, *others) in turns.items():
        more = f" (and in {len(others)} more of the probes)" if others else ""
        written.append(f"With {first}{more}, {problem}.")
    return written


def _as_written(syntax: Syntax, sample: Sample) -> str:
    """The output. A model has to close reasoning that the prompt opened, even if the template does not."""
    opened = syntax.opened_reasoning(sample.prompt)
    if opened and not sample.reply.reasoning and opened.close not in sample.output:
        return opened.close + sample.output
    return sample.output


def _spellings(syntax: Syntax, sample: Sample) -> list[str]:
    """The output, and the same without the slips that only templates make.

    They print empty reasoning and their own indentation, and some forget to close a group of one call.
    """
    spellings = [_as_written(syntax, sample)]
    if not sample.reply.reasoning and not syntax.opened_reasoning(sample.prompt):
        spellings.append(sample.after_empty_reasoning(syntax.reasoning))
    closing = literals(syntax.form.closing)
    if closing and closing[-1] not in sample.output:
        spellings += [spelling + "".join(syntax.form.closing) for spelling in spellings]
    spellings += [spelling.lstrip() for spelling in spellings]
    spellings += [_with_spaced_json(spelling, sample.reply) for spelling in spellings]
    spellings += [on_one_line(spelling) for spelling in spellings]
    spellings += [_INDENTATION.sub("", spelling) for spelling in spellings]
    return list(dict.fromkeys(spellings))


def _with_spaced_json(output: str, reply: Reply) -> str:
    """The output with spaces in its arguments' JSON. Some backends allow no other way to write it."""
    for _, arguments in reply.calls:
        for sort_keys in (False, True):
            compact = json.dumps(arguments, sort_keys=sort_keys, separators=(",", ":"))
            output = output.replace(compact, json.dumps(arguments, sort_keys=sort_keys))
    return output


def _misreading(syntax: Syntax, sample: Sample) -> str:
    reply = sample.reply
    text, reasoning, calls = _parse(syntax, reply.tools, sample.prompt, _as_written(syntax, sample))
    expected = [(name, json.dumps(arguments, sort_keys=True)) for name, arguments in reply.calls]
    if reply.calls and not (text or reply.reasoning):
        text, reasoning = reasoning, ""  # gpt-oss's template prints the text beside a call as reasoning.
    if text != reply.text and text:
        return f"the content would be {_quoted(text, reply.words)}"
    if reasoning != reply.reasoning:
        return f"the reasoning would be {_quoted(reasoning, reply.words)}"
    if text != reply.text:
        return "the text would be lost"
    if [name for name, _ in calls] != [name for name, _ in expected]:
        return "a call would be lost"
    if calls != expected:
        return "the arguments would come back changed"
    return ""


def _parse(
    syntax: Syntax, tools: list[Tool], prompt: str, output: str
) -> tuple[str, str, list[tuple[str, str]]]:
    """The text, the reasoning, and each whole call's name and arguments."""
    parser = OutputParser(syntax, tools, prompt)
    text = ""
    reasoning = ""
    name = ""
    calls = []
    for event in merged(parser.feed(output) + parser.finish(cut_short=False)):
        if isinstance(event, Text):
            text += event.text
        elif isinstance(event, Reasoning):
            reasoning += event.text
        elif isinstance(event, CallStart):
            name = event.name
        elif isinstance(event, Arguments) and parser.calls_complete:
            calls.append((name, json.dumps(json.loads(event.text), sort_keys=True)))
    return text.strip(), reasoning.strip(), calls


def _quoted(text: str, probe_words: list[str]) -> str:
    for word in sorted(probe_words, key=len, reverse=True):
        text = text.replace(word, "…")
    return repr(text[:_MAX_QUOTED])
