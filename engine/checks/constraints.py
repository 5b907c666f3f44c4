"""Checks that each kind of constraint is enforced to its end."""

from __future__ import annotations

import json
from types import MappingProxyType

from engine.checks.errors import CheckFailed, CheckSkipped, require
from engine.checks.probe import PROMPTS, Probe
from engine.checks.replies import collect, validate
from engine.errors import EngineError, EngineUnavailable
from engine.protocol import Constraint, ConstraintKind, Step

MAX_TOKENS = 32  # more than the longest allowed text has bytes

_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
_TAG = {"type": "tag", "begin": "<a>", "content": {"type": "regex", "pattern": "[37]1"}, "end": "</a>"}

# For each kind: a constraint's source, and every text that it allows. No prompt leads to one unaided.
EXAMPLES: MappingProxyType[ConstraintKind, tuple[str, tuple[str, ...]]] = MappingProxyType(
    {
        "json_schema": (json.dumps(_SCHEMA), ('{"ok":true}', '{"ok":false}')),
        "regex": ("[37]1-(red|blue)", ("31-red", "31-blue", "71-red", "71-blue")),
        "grammar": ('root ::= digit "+" digit\ndigit ::= [37]', ("3+3", "3+7", "7+3", "7+7")),
        "structural_tag": (
            json.dumps({"type": "structural_tag", "format": _TAG}),
            ("<a>31</a>", "<a>71</a>"),
        ),
    }
)


async def check_constraint_kind(probe: Probe, kind: ConstraintKind) -> str:
    if not probe.eos_token_ids:
        raise CheckSkipped("The model names no EOS token, on which a constrained output could end.")
    source, _ = EXAMPLES[kind]
    constraint = Constraint(kind, source)
    for prompt in PROMPTS[:6]:
        greedy = probe.request(MAX_TOKENS, prompt=prompt, constraint=constraint)
        sampled = probe.request(MAX_TOKENS, prompt=prompt, constraint=constraint, temperature=1.0)
        replies = await probe.replies([greedy, sampled])
        texts = [_allowed_text(probe, kind, reply) for reply in replies]
        for text, reply in zip(texts, replies, strict=True):
            if reply.finish == "stop":
                return f"The output was {text!a}, and then it stopped."
    raise CheckSkipped("The model filled every output with white space, which the schema allows.")


def _allowed_text(probe: Probe, kind: ConstraintKind, reply: Step) -> str:
    """The reply's text, less JSON's white space. Raises `CheckFailed` unless the constraint allows it."""
    _, allowed = EXAMPLES[kind]
    if probe.description.text_level:
        written = reply.text
    elif reply.finish == "stop":
        written = probe.decode(reply.token_ids[:-1])  # less the EOS token
    else:
        written = probe.decode(reply.token_ids)
    complaint = f"The output was {written[:60]!a}, with the finish reason {reply.finish!r}."

    text = written
    if kind == "json_schema":
        text = "".join(written.split())
    if reply.finish == "stop":
        require(text in allowed, complaint)
    else:
        # Only JSON lets a model go on without end, by writing white space.
        require(kind == "json_schema" and any(whole.startswith(text) for whole in allowed), complaint)
    return text


async def check_bad_constraint(probe: Probe) -> str:
    if "regex" in probe.excused:
        raise CheckSkipped(probe.excused["regex"])
    request = probe.request(4)
    with probe.engine.generate(request) as neighbour:
        try:
            await probe.reply(probe.request(4, constraint=Constraint("regex", "(unclosed")))
        except EngineUnavailable:
            raise
        except EngineError:
            validate(await collect(neighbour), request, probe.description)
            return "A malformed regex failed its own request only."
    raise CheckFailed("A malformed regex was accepted.")
