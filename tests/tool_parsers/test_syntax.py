"""Choosing a syntax by name, and what it writes for templates with no tool support."""

import json
import re

import pytest

from tests.tool_parsers.parsing import WRITTEN, parse, syntax_for
from tool_parsers import Tool, choose_syntax, formats


def test_a_named_format_is_obeyed_on_any_template():
    syntax = choose_syntax("<tool_call>", (), "llama3_json")
    assert (syntax.name, syntax.native) == ("llama3", True)


def test_a_named_format_still_takes_its_spelling_from_the_template():
    assert choose_syntax("[TOOL_CALLS]", (), "mistral").form == formats.MISTRAL_ARRAY


def test_unknown_names_are_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"'hermez'.*hermes.*llama3_json"):
        choose_syntax(None, (), "hermez")
    with pytest.raises(ValueError, match="auto, think, none"):
        choose_syntax(None, (), reasoning="qwen3")


def test_the_vocabulary_decides_only_for_a_template_that_prints_calls():
    vocabulary = ["<|tool_call_begin|>"]
    assert choose_syntax("{{ message.tool_calls }}", vocabulary).name == "kimi_k2"
    assert not choose_syntax("{{ message.content }}", vocabulary).native


def test_reasoning_can_be_turned_off():
    assert not choose_syntax("<think></think>", ["</think>"], reasoning="none").reasons


@pytest.mark.parametrize(
    ("label", "shape"),
    [("hermes", r"call_\w{24}"), ("mistral", "[A-Za-z0-9]{9}"), ("kimi_k2", r"functions\.f:3")],
)
def test_call_ids_have_the_shape_that_the_template_accepts(label, shape):
    assert re.fullmatch(shape, syntax_for(label).call_id("f", 3))


@pytest.mark.parametrize("label", WRITTEN)
def test_a_past_call_is_written_as_it_is_read(label):
    syntax, arguments = syntax_for(label), {"city": "Århus", "days": [1, 2]}
    text = syntax.write_call("f", json.dumps(arguments))
    assert parse(syntax, [Tool("f")], "", [text]).calls == [("f", arguments)]


WEATHER = '{"name": "f", "arguments": {"city": "Ulm"}}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite", f"<|tool_call|>[{WEATHER}]"),
        ("hunyuan_a13b", f"<answer>\n<tool_calls>[{WEATHER}]</tool_calls>\n</answer>"),
        ("phi4_mini_json", f"functools[{WEATHER}]"),
        ("lfm2", "<|tool_call_start|>[f(city='Ulm')]<|tool_call_end|>"),
        ("longcat", f"<longcat_tool_call>\n{WEATHER}\n</longcat_tool_call>"),
        ("ernie45", f"<response>\n</response>\n<tool_call>\n{WEATHER}\n</tool_call>"),
        (
            "ernie55",
            '<ernie:tool_call><invoke name="f"><parameter name="city">Ulm</parameter></invoke>'
            "</ernie:tool_call>",
        ),
        (
            "step3",
            '<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="f">'
            '<steptml:parameter name="city">Ulm</steptml:parameter></steptml:invoke>'
            "<｜tool_call_end｜><｜tool_calls_end｜>",
        ),
    ],
)
def test_formats_that_no_template_shows(name, text):
    parsed = parse(choose_syntax(None, (), name), [Tool("f")], "", text)
    assert (parsed.content, parsed.calls, parsed.complete) == ("", [("f", {"city": "Ulm"})], True)


def test_a_named_formats_answer_is_unwrapped():
    parsed = parse(
        choose_syntax(None, (), "ernie45", "think"),
        [],
        "<think>",
        "Hm.</think>\n<response>\nYes.\n</response>\n",
    )
    assert (parsed.reasoning, parsed.content) == ("Hm.", "Yes.")


def test_past_arguments_that_are_no_object_are_kept():
    assert '{"arguments": "{oops"}' in syntax_for("hermes").write_call("f", "{oops")


def test_the_description_lists_the_tools_and_shows_the_format():
    text = syntax_for("hermes").describe_tools([Tool("tide", "Tide times.", {"type": "object"})])
    assert '{"name": "tide", "description": "Tide times.", "parameters": {"type": "object"}}' in text
    assert '<tool_call>\n{"name": "function_name", "arguments": {' in text
