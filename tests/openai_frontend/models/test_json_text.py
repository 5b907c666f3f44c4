import json

import orjson
import pydantic_core
import pytest

from openai_frontend.models.json_text import parse_json, repair_json

DOCUMENT = json.dumps({"city": 'O"slo é', "days": [1, 25, {"wet": True}], "note": None, "more": {"a": "b c"}})


@pytest.mark.parametrize("read", [parse_json, repair_json])
def test_nesting_is_bounded(read):
    assert read("[" * 64 + "]" * 64) == json.loads("[" * 64 + "]" * 64)
    assert read(json.dumps([[1]] * 100)) == [[1]] * 100
    for text in ("[" * 65 + "]" * 65, "[" * 100_000 + "]" * 100_000, '{"a":' * 70, '{"a":' * 3000):
        with pytest.raises(ValueError):
            read(text)


def test_a_strict_reading_can_be_written_again_and_a_lenient_one_is_exact():
    text = f'{{"n": {10**30}}}'
    assert orjson.loads(orjson.dumps(parse_json(text))) == {"n": 1e30}
    assert parse_json(text, lenient=True) == {"n": 10**30}
    with pytest.raises(ValueError):
        parse_json("NaN")


def test_a_cut_value_is_completed():
    assert repair_json('{"a": [1], "b": "New Yo') == {"a": [1], "b": "New Yo"}


def test_without_the_cut_value_every_prefix_reads_as_in_the_sdks():
    for end in range(1, len(DOCUMENT) + 1):
        prefix = DOCUMENT[:end]
        assert repair_json(prefix, keep_cut_value=False) == pydantic_core.from_json(
            prefix, allow_partial=True
        )


@pytest.mark.parametrize("text", ["", "[1, 2", "city=Oslo", '{"a": 1} and more', '{"a": [' + "1," * 10_000])
def test_what_is_not_a_cut_object_or_is_too_costly_is_refused(text):
    with pytest.raises(ValueError):
        repair_json(text)
