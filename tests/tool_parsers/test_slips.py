"""Each kind of slip that one model was seen to make is recovered in every format where it can happen."""

import json
import random

import pytest

from tests.tool_parsers.parsing import WRITTEN, exact, parse_every_way, syntax_for
from tool_parsers import Tool
from tool_parsers.description import Pairs, Slot, fill
from tool_parsers.writing import write_calls

PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}, "boats": {"type": "array"}}
TOOLS = [Tool("tides", parameters={"type": "object", "properties": PROPERTIES})]
ARGUMENTS = {"port": "Oban", "days": 2}

each_form = pytest.mark.parametrize("label", WRITTEN)
each_tag_form = pytest.mark.parametrize(
    "label", [label for label in WRITTEN if isinstance(syntax_for(label).form.body, Pairs)]
)


def written(label, arguments):
    return write_calls(syntax_for(label).form, [("tides", arguments)])


def check(label, text, arguments, tools=TOOLS):
    parsed = parse_every_way(syntax_for(label), tools, "", text, random.Random(0))
    assert (parsed.content, parsed.complete) == ("", True)
    assert exact(parsed.calls) == exact([("tides", arguments)])


@each_form
@pytest.mark.parametrize("key", ["arguments", "parameters"])
def test_arguments_wrapped_once_more_are_unwrapped(label, key):
    check(label, written(label, {key: ARGUMENTS}), ARGUMENTS)


@each_form
def test_a_wrapper_that_the_schema_lists_or_that_is_not_alone_stays(label):
    beside = {"arguments": {"a": 1}, "days": 2}
    check(label, written(label, beside), beside)
    listing = [Tool("tides", parameters={"properties": {"arguments": {"type": "object"}}})]
    check(label, written(label, {"arguments": ARGUMENTS}), {"arguments": ARGUMENTS}, listing)


@each_form
def test_a_string_where_the_schema_allows_none_gets_the_schemas_type(label):
    boats = [{"name": "Tern"}]
    text = written(label, {"port": "7", "days": "2", "boats": json.dumps(boats)})
    check(label, text, {"port": "7", "days": 2, "boats": boats})
    check(label, written(label, {"days": "soon"}), {"days": "soon"})


@each_tag_form
def test_json_that_is_escaped_once_too_often(label):
    text = written(label, {"boats": [{"name": "Tern"}]}).replace('"name": "Tern"', r"\"name\": \"Tern\"")
    check(label, text, {"boats": [{"name": "Tern"}]})


@each_tag_form
def test_a_json_object_in_place_of_tags(label):
    form = syntax_for(label).form
    start = fill(form.opening + form.head, {Slot.NAME: "tides"})
    check(label, start + json.dumps(ARGUMENTS) + "".join(form.tail + form.closing), ARGUMENTS)


@each_tag_form
def test_a_tag_that_is_not_closed_before_the_next(label):
    pairs = syntax_for(label).form.body
    check(label, written(label, ARGUMENTS).replace(pairs.close[0] + pairs.after, "", 1), ARGUMENTS)


@pytest.mark.parametrize(
    ("label", "text"),
    [
        ("minimax_m2", '<minimax:tool_call>\n<invoke name="tides"/>\n</minimax:tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=tides />\n</tool_call>"),
        ("gemma4", "<|tool_call>:tides{}<tool_call|>"),
        ("deepseek_v3", "<｜tool▁call▁begin｜><｜tool▁sep｜>tides\n```json\n{}\n```<｜tool▁call▁end｜>"),
    ],
)
def test_a_self_closed_tag_or_a_missing_word(label, text):
    check(label, text, {})


@pytest.mark.parametrize(("tail", "start"), [("", "<think>\n<think>"), ("<think>", "<think><think>")])
def test_reasoning_that_is_opened_again(tail, start):
    parsed = parse_every_way(
        syntax_for("hermes", "think"), [], tail, start + "Hm.</think>Yes.", random.Random(0)
    )
    assert (parsed.reasoning, parsed.content) == ("Hm.", "Yes.")
