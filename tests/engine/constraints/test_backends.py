"""Cases that a backend gets wrong by itself, on the real backends."""

import json
import random
import re
from importlib.metadata import version

import pytest

from engine.constraints.check import prepare_constraint
from engine.protocol import Constraint
from tests.engine.constraints.backends import BACKENDS, XGrammar
from tests.engine.constraints.following import schema

NESTED = {"type": "object", "properties": {}}
CASES = {
    "negative integer": ({"type": "integer", "minimum": -5}, [-5, -3, 0, 70], [-6, -50]),
    "negative number": ({"type": "number", "minimum": -90, "maximum": 90}, [-0.5, -90, 89.99], [-90.5, 91]),
    "fraction": ({"type": "number", "minimum": 0, "maximum": 1}, [0, 0.25, 1], [1.5]),
    "above zero": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0, 0.6]),
    "below minus one": (
        {"type": "number", "minimum": -1.5, "exclusiveMaximum": -1},
        [-1.5, -1.25],
        [-1, -1.0],
    ),
    "length": ({"type": "string", "maxLength": 3}, ['a"\n', "日本語"], ["abcd"]),
    "url": (
        {"type": "string", "format": "uri", "minLength": 1, "maxLength": 40},
        ["https://a.b/c"],
        ["a:" * 21],
    ),
    "free object": ({"type": "object", "properties": {"x": NESTED}}, [{"x": {"k": 1}}], [{"k": 1}]),
    "empty object": (
        {"type": "object", "properties": {"x": NESTED | {"additionalProperties": False}}},
        [{"x": {}}],
        [{"x": {"k": 1}}],
    ),
}


@pytest.mark.parametrize("make", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_a_schema_means_the_same_on_every_backend(name, make):
    source, valid, invalid = CASES[name]
    backend = make(schema(source))
    assert [
        value for value in valid + invalid if backend.accepts(json.dumps(value, ensure_ascii=False))
    ] == valid
    assert not backend.accepts("-")


@pytest.mark.parametrize(
    "pattern", ["", r"a\x00b", r"[\u4e00-\u9fa5]{3}", "[é-\ud7ff]{9}", r"a([^\s\S]|b)", ".{20}"]
)
def test_a_regex_has_no_dead_end_under_xgrammar_and_gives_valid_utf8(pattern):
    backend = XGrammar(Constraint("regex", pattern))
    for seed in range(20):
        assert re.fullmatch(pattern, backend.walk(random.Random(seed)).decode())


@pytest.mark.skipif(
    version("llguidance").startswith("0."),
    reason="llguidance checks every pattern first, and before version 1 it refuses an inner anchor",
)
@pytest.mark.parametrize("pattern", ["^(^a|b)$", "^(^a$|^b$)$", "^^[ab]$$"])
def test_an_anchor_may_be_repeated_under_xgrammar(pattern):
    texts = ["", "a", "b", "ab", "xb", "bx"]
    whole = XGrammar(Constraint("regex", pattern))
    assert list(filter(whole.accepts, texts)) == ["a", "b"]
    inside = XGrammar(schema({"type": "string", "pattern": pattern}))
    assert [text for text in texts if inside.accepts(json.dumps(text))] == ["a", "b"]


def test_a_long_pattern_is_cut_into_short_rules_since_one_rule_takes_quadratic_time():
    constraint = schema({"type": "string", "pattern": "^" + "[ab]c" * 200 + "$"})
    rules = prepare_constraint(constraint, "xgrammar").source.splitlines()
    assert max(map(len, rules)) < 300
    backend = XGrammar(constraint)
    assert [count for count in (199, 200, 201) if backend.accepts(json.dumps("bc" * count))] == [200]
