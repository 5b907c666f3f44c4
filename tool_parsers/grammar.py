"""The grammar of a whole output, from the descriptions that parse it: reasoning, then calls or text."""

from collections.abc import Iterable, Sequence
from typing import Any

from tool_parsers.argument_grammars import ANY_OBJECT, NO_ARGUMENTS, arguments_grammar
from tool_parsers.calls import ENVELOPE_KEYS
from tool_parsers.elements import (
    Element,
    any_text,
    either,
    optional,
    regex,
    repeated,
    sequence,
    tag,
    triggered,
)
from tool_parsers.formats import Envelope, Format, Slot, is_marker
from tool_parsers.harmony import open_channel
from tool_parsers.schemas import Schema
from tool_parsers.syntax import Syntax
from tool_parsers.tools import Tool
from tool_parsers.writing import fill, to_json

Groups = list[tuple[list[str], Schema]]  # names, and the schema that they share

_GAP = r"\n{0,2}"
_NEXT_MESSAGE = "<|start|>assistant"
_MAX_PREFIX = 64


def output_grammar(
    syntax: Syntax,
    prompt_tail: str,
    tools: Sequence[Tool],
    *,
    required: bool,
    parallel: bool,
    answer: dict[str, Any] | None,
) -> dict[str, Any]:
    """A structural tag for xgrammar. `answer` is the element that a plain answer must match, if any."""
    groups: Groups = [
        ([tool.name], tool.parameters or NO_ARGUMENTS) for tool in tools if required or tool.strict
    ]
    if loose := [tool.name for tool in tools if not (required or tool.strict)]:
        groups.append((loose, ANY_OBJECT))
    required = required and bool(tools)
    if syntax.family.channels:
        whole = _harmony(syntax, prompt_tail, groups, required, answer)
    else:
        whole = sequence(_reasoning(syntax, prompt_tail), _reply(syntax, groups, required, parallel, answer))
    return {"type": "structural_tag", "format": whole}


def _reasoning(syntax: Syntax, prompt_tail: str) -> Element | str:
    markers = syntax.reasoning
    if markers and syntax.opened_reasoning(prompt_tail):
        return sequence(tag("", any_text(), markers.close), regex(_GAP))
    if not markers or not syntax.expects_reasoning or prompt_tail.rstrip().endswith(markers.close):
        return ""
    return optional(regex(_GAP), tag(markers.open, any_text(), markers.close), regex(_GAP))


def _reply(syntax: Syntax, groups: Groups, required: bool, parallel: bool, answer: Element | None) -> Element:
    if not groups:
        return answer or any_text()
    form = syntax.form
    calls = [_call(form, names, schema) for names, schema in groups]
    run = repeated(calls, form.separator, most_one=not parallel)
    if form.closing:
        run = tag("".join(form.opening), run, "".join(form.closing))
    # A form that only adds a marker in front, as <|python_tag|> does.
    leads = [
        other.trigger
        for other in syntax.family.forms
        if other.opening and (other.opening[1:], other.closing) == (form.opening, form.closing)
    ]
    only_calls = sequence(regex(_GAP), either("", *leads) if leads else "", run)
    if required:
        return only_calls
    if answer:
        return either(only_calls, answer)
    others = [marker for other in syntax.family.forms if is_marker(marker := other.trigger)]
    others = list(dict.fromkeys(marker for marker in others if marker != form.trigger))
    if is_marker(form.trigger):
        return triggered(form.trigger, [run] if form.closing else calls, others, most_one=not parallel)
    if syntax.reasoning:
        others.append(syntax.reasoning.close)
    return either(only_calls, sequence(_unlike_a_call(form, groups), any_text(others)))


def _call(form: Format, names: list[str], schema: Schema) -> Element:
    head, end = form.head, "".join(form.tail)
    if isinstance(form.body, Envelope):
        head, end = (*head, '{"name": "', Slot.NAME, f'", "{form.body.key}": '), "}" + end
        names = [to_json(name)[1:-1] for name in names]
    at = next(index for index, piece in enumerate(head) if isinstance(piece, Slot))
    name = either(*names)
    if head[at] is Slot.NUMBERED_NAME:
        name = sequence("functions.", name, ":", regex("[0-9]{1,5}"))
    if form.id_marker:
        name = sequence(name, optional(form.id_marker, regex("[A-Za-z0-9]{9}")))
    content = sequence(name, fill(head[at + 1 :], {}), arguments_grammar(form, schema))
    return tag(fill(head[:at], {}), content, end)


def _unlike_a_call(form: Format, groups: Groups) -> Element:
    """The start of an answer, in a format whose calls have no marker, up to where it can no longer be one."""
    if isinstance(form.body, Envelope):
        words = [f"{quote}{key}{quote}" for quote in "\"'" for key in ENVELOPE_KEYS]
    else:
        words = [f"{name}("[:_MAX_PREFIX] for names, _ in groups for name in names]
    space, opener = r" \t\r\n", _escaped(form.trigger)
    return regex(
        f"[{space}]{{0,8}}([^{space}{opener}<]|<[^|]|{opener}[{space}]{{0,8}}{_none_of(words, space)})"
    )


def _none_of(words: Iterable[str], also: str = "") -> str:
    """A pattern for the shortest texts that begin none of the words."""
    rests: dict[str, list[str]] = {}
    for word in words:
        rests.setdefault(word[0], []).append(word[1:])
    longer = [_escaped(char) + _none_of(rest) for char, rest in rests.items() if all(rest)]
    return f"({'|'.join([f'[^{also}' + ''.join(map(_escaped, rests)) + ']', *longer])})"


def _escaped(char: str) -> str:
    return "\\" + char if char in r"\.^$*+?()[]{}|-" else char


def _harmony(
    syntax: Syntax, prompt_tail: str, groups: Groups, required: bool, answer: Element | None
) -> Element:
    text = any_text(("<|start|>", "<|channel|>", "<|call|>", "<|return|>"))
    final = answer or text
    channel = open_channel(prompt_tail)
    if channel == "final" and not required:
        return final
    before: list[Element] = []
    if channel:
        before.append(
            sequence(tag("", text, "<|end|>") if channel == "analysis" else "<|end|>", _NEXT_MESSAGE)
        )
    elif syntax.reasons:
        before.append(optional(tag("<|channel|>analysis<|message|>", text, "<|end|>"), _NEXT_MESSAGE))
    if not (required or answer):
        before.append(optional(tag("<|channel|>commentary<|message|>", text, "<|end|>"), _NEXT_MESSAGE))
    options = []
    for names, schema in groups:
        name = either(*names)
        header = either(
            sequence("<|channel|>commentary to=functions.", name, optional(" "), "<|constrain|>json"),
            sequence(" to=functions.", name, "<|channel|>commentary ", optional("<|constrain|>"), "json"),
        )
        arguments = arguments_grammar(syntax.form, schema)
        options.append(sequence(header, "<|message|>", arguments, optional("<|call|>")))
    if not required:
        options.append(sequence("<|channel|>final", optional(" <|constrain|>json"), "<|message|>", final))
    return sequence(*before, either(*options))
