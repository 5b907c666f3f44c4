"""On random schemas, each real backend allows only valid documents, has no dead end, and loses no value.

For a longer run, set SCHEMA_SEEDS=0:20000 and give pytest `-s --timeout 0`.
"""

import itertools
import json
import os
import random
import re
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import jsonschema
import pytest

from engine.constraints.check import relax_schema
from engine.errors import RequestRejected
from tests.engine.constraints.backends import BACKENDS, XGrammar
from tests.engine.constraints.following import schema as constraint
from tests.engine.constraints.following import structural
from tests.engine.constraints.random_schemas import Schemas, mutated, value

SEEDS = range(*map(int, os.environ.get("SCHEMA_SEEDS", "0:30").split(":")))


def ecma(pattern):
    """JSON Schema's `\\d` and `\\w` are ASCII, and its `$` does not match before a last newline."""
    return re.sub(r"\\[dwW]", r"(?a:\g<0>)", pattern).replace("$", r"\Z")


def _multiple_of(validator, multiple, instance, schema):
    if validator.is_type(instance, "number") and Fraction(instance) % Fraction(multiple):
        yield jsonschema.ValidationError("not a multiple")


def _is_integer(checker, instance):
    return type(instance) is int or (
        isinstance(instance, Decimal) and instance == instance.to_integral_value()
    )


Base = jsonschema.Draft202012Validator
Validator = jsonschema.validators.extend(
    Base, {"multipleOf": _multiple_of}, type_checker=Base.TYPE_CHECKER.redefine("integer", _is_integer)
)


def judge(schema):
    """Whether a text is valid, by `jsonschema`. Numbers are read as decimals, which do not round."""

    def translated(members):
        if isinstance(members.get("pattern"), str):
            members["pattern"] = ecma(members["pattern"])
        if "patternProperties" in members:
            members["patternProperties"] = {
                ecma(key): one for key, one in members["patternProperties"].items()
            }
        return members

    def number(text):
        return Decimal(re.sub(r"([eE][+-]?\d{3})\d+", r"\1", text))  # an exponent that a decimal can hold

    validator = Validator(json.loads(json.dumps(schema), parse_float=Decimal, object_hook=translated))

    def is_valid(text):
        try:
            return validator.is_valid(json.loads(text, parse_float=number))
        except json.JSONDecodeError:
            return False

    return is_valid


def spellings(document):
    plain = json.dumps(document, ensure_ascii=False)
    return [plain, json.dumps(document), plain.replace('"a":', '"\\u0061":'), plain.replace("0", "-0", 1)]


def with_a_repeated_key(rng, text):
    return text[:-1] + f', "{rng.choice(["a", "b", "kind"])}": {json.dumps(value(rng, 0))}}}'


def walks(backend, rng, count):
    written = (backend.walk(rng) for _ in range(count))
    return [data.decode() for data in written if data is not None]


@pytest.mark.parametrize("make", BACKENDS)
def test_no_invalid_document_is_allowed(make):
    counts = Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        schema = Schemas(rng).root()
        in_tag = seed % 4 == 0
        element = {"type": "json_schema", "json_schema": schema}
        try:
            backend = make(structural(element) if in_tag else constraint(schema))
        except RequestRejected:
            counts["refused"] += 1
            continue
        counts["accepted"] += 1
        is_valid = judge(schema)
        for text in walks(backend, rng, 6):
            counts["walks"] += 1
            assert is_valid(text), (seed, text, json.dumps(schema))
            changes = [spelling for _ in range(4) for spelling in spellings(mutated(rng, json.loads(text)))]
            for changed in {*changes, with_a_repeated_key(rng, text)}:
                if changed.isprintable() and not is_valid(changed):
                    counts["invalid documents"] += 1
                    assert not backend.accepts(changed), (seed, changed, json.dumps(schema))
    print(make.__name__, dict(counts))
    assert counts["accepted"] > len(SEEDS) / 2 and counts["invalid documents"] > 5 * len(SEEDS)


def orders(document):
    """The document with its keys in every order, since a grammar fixes one."""
    if isinstance(document, list):
        yield from map(list, itertools.product(*map(orders, document)))
    elif isinstance(document, dict):
        for keys in itertools.permutations(document):
            for members in itertools.product(*(orders(document[key]) for key in keys)):
                yield dict(zip(keys, members, strict=True))
    else:
        yield document


def has_narrowing(schema, make):
    """The documented cases in which only some of the valid values are written."""
    text = json.dumps(schema)
    tag_is_required = '"oneOf"' in text and '"properties"' in text
    match_is_whole = make is XGrammar and '"pattern": "a"' in text and "Length" in text
    multiples_lack_a_sign = make is not XGrammar and "multipleOf" in text
    return tag_is_required or match_is_whole or multiples_lack_a_sign


def whole_numbers(text):
    return json.loads(
        text, parse_float=lambda number: float(number) if float(number) % 1 else int(float(number))
    )


@pytest.mark.parametrize("make", BACKENDS)
def test_no_valid_value_is_lost(make):
    counts = Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        schema = Schemas(rng, open_objects=True).root()
        if has_narrowing(schema, make):
            continue
        is_valid = judge(schema)
        documents = [value(rng) for _ in range(20)]
        try:
            backend = make(constraint(schema))
        except RequestRejected as error:
            if "allows no value" in str(error):
                counts["unsatisfiable"] += 1
                assert not any(is_valid(json.dumps(one)) for one in documents), (seed, json.dumps(schema))
            continue
        counts["accepted"] += 1
        for text in walks(backend, rng, 4):
            if re.fullmatch(r"[ -~]{,60}", text) and not re.search(r"\d[eE]|[\d.]{8}|\\u", text):
                documents += [mutated(rng, json.loads(text)) for _ in range(5)]
        for text in filter(is_valid, map(json.dumps, documents)):
            variants = list(itertools.islice(orders(whole_numbers(text)), 200))
            if len(variants) < 200:
                counts["valid documents"] += 1
                texts = (json.dumps(variant, ensure_ascii=False) for variant in variants)
                assert any(map(backend.accepts, texts)), (seed, text, json.dumps(schema))
    print(make.__name__, dict(counts))
    assert counts["valid documents"] > 2 * len(SEEDS)


@pytest.mark.parametrize("make", BACKENDS[:2])
def test_a_relaxed_schema_is_never_refused(make):
    for seed in SEEDS:
        rng = random.Random(seed)
        relaxed = relax_schema(Schemas(rng).root(), make.name)
        is_valid = judge(relaxed)
        for text in walks(make(constraint(relaxed)), rng, 2):
            assert is_valid(text), (seed, text, json.dumps(relaxed))
