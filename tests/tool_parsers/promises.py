"""What must hold for any output at all. The property tests and scripts/fuzz-parsers both check it."""

import json
import re

from engine.constraints.tidy import tidy_schema
from tests.tool_parsers.parsing import LOOKALIKES, exact, parse_every_way
from tool_parsers import Tool, choose_syntax
from tool_parsers.description import Pairs, literals
from tool_parsers.formats import FAMILIES
from tool_parsers.writing import write_calls

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "number"},
    "o": {"type": "object"},
    "l": {"type": "array"},
    "m": {"type": ["string", "null"]},
    "u": {"anyOf": [{"type": "string"}, {"type": "integer"}, {"$ref": "#"}]},
}
TOOLS = [Tool("f", parameters=tidy_schema({"type": "object", "properties": PROPERTIES})), Tool("g")]
SYNTAXES = [choose_syntax(None, (), name, "think") for name in FAMILIES if name not in LOOKALIKES] + [
    choose_syntax("[THINK][/THINK]", (), "mistral")
]
# A word that no format gives a meaning, so that each one fed must come out somewhere.
WITNESS = "Ж"
FIELDS = ("text", "name", "id")
COMMON = [
    *"{}[]():,;=\"'\\ \n<fgsnolmu1-.é\ud83d\x00",
    *('"name"', '"arguments"', '"parameters"', '"id"', '"f"', '"s": ', '{"name": "f", "arguments": '),
    *("true", "None", "null", "1e5", '"""', "\\u", "d83d", "\\ude80", "\\x", "functions.", ":0"),
    *("to=", "analysis", "final", WITNESS),
]


def fragments(syntax):
    """Pieces that reach deep into a format when they are strung together at random."""
    found = [*syntax.markers, *COMMON]
    for form in syntax.family.forms:
        found += literals(form.head + (form.body.head if isinstance(form.body, Pairs) else ()))
        found.append(write_calls(form, [("f", {"s": "x", "o": {"k": [1]}})]))
        for key in PROPERTIES:
            found += write_calls(form, [("f", {key: "@"})]).split("@")
    return list(dict.fromkeys(found))


def check_any_output(syntax, text, opened, cut_short, rng):
    tail = syntax.reasoning.open if opened else ""
    parsed = parse_every_way(syntax, TOOLS, tail, text, rng, cut_short)
    if not (opened or parsed.calls or any(marker in text for marker in (*syntax.markers, "to="))):
        assert parsed.content == re.sub("[\ud800-\udfff]", "\ufffd", text)
    # Harmony headers, and an envelope's id and type, are framing that may hold any word.
    if not (cut_short or syntax.family.channels or re.search("[\"'](id|type)[\"']", text)):
        emitted = "".join(str(getattr(event, field, "")) for event in parsed.events for field in FIELDS)
        assert emitted.count(WITNESS) >= text.count(WITNESS), "output was lost"
    return parsed


def check_round_trip(syntax, form, calls, rng):
    tools = [Tool(name, parameters=schema_of(arguments)) for name, arguments in calls]
    parsed = parse_every_way(syntax, tools, "", write_calls(form, calls), rng)
    assert (parsed.content, parsed.complete) == ("", True)
    assert exact(parsed.calls) == exact(calls)


def random_value(rng, words, depth=0):
    kind = rng.randrange(8 if depth < 3 else 6)
    if kind < 4:
        return "".join(rng.choices(words, k=rng.randrange(6)))
    if kind < 6:
        return rng.choice([0, -17, 10**20, 2.5, -1e-7, True, False, None])
    if kind == 6:
        return [random_value(rng, words, depth + 1) for _ in range(rng.randrange(3))]
    return random_arguments(rng, words, depth + 1)


def random_arguments(rng, words, depth=0):
    keys = rng.sample(["name", "arguments", "path", "max_n", "città", "键"], rng.randrange(4))
    return {key: random_value(rng, words, depth) for key in keys}


def random_calls(rng, syntax, form, most):
    """Calls with nested values, markers and quotes inside strings, and several scripts."""
    words = [
        *syntax.markers,
        *"\"'\\\n\t {}[],:<>&",
        "007",
        "null",
        "```",
        "&amp;",
        "日本",
        "שלום",
        "🚀",
        "a b",
    ]
    calls = []
    for name in rng.sample(["get_time", "mcp__db-1__list", "files.read"], rng.randint(1, most)):
        while not expressible(form, arguments := random_arguments(rng, words)):
            pass
        calls.append((name, arguments))
    return calls


def schema_of(arguments):
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return {"properties": {key: {"type": names.get(type(value), "null")} for key, value in arguments.items()}}


def expressible(form, arguments):
    """A raw string has no escapes, so it cannot hold its own closing marker before what follows a value."""
    text = json.dumps(arguments, ensure_ascii=False).replace("\\n", "").replace('\\"', '"')
    if isinstance(form.body, Pairs):
        followers = "|".join(map(re.escape, literals((form.body.head[0], *form.tail, *form.closing))))
        return not re.search(rf"{re.escape(form.body.close[0])}(\s|\\[tr])*({followers})", text)
    quote = getattr(form.body, "raw_quote", "")
    return not quote or quote not in text
