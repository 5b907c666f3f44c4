"""What `tool_parsers.learning` needs from the server: printed turns, tokens and a grammar matcher."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from engine.constraints.check import prepare_constraint
from engine.constraints.matcher import build_matchers
from engine.constraints.probes import byte_tokenizer
from engine.errors import RequestRejected
from engine.protocol import Constraint
from openai_frontend.models.template.capabilities import TemplateCapabilities, Turn, as_parts, with_reasoning
from openai_frontend.models.template.effort import Effort
from openai_frontend.models.template.jinja import REASONING_KEYS, Jinja
from openai_frontend.models.text import Tokenizer
from tool_parsers.learning import Reply, Tokens
from tool_parsers.learning.probes import CALL_IDS, FOLLOW_UP, NAME, QUESTION, REPLIES, VALUE, Probe

# Converted checkpoints do not always mark their control tokens as special, so their shape counts too.
_CONTROL_SHAPE = re.compile(r"<[|｜].*>|<.*[|｜]>|<(start|end)_of_\w+>")
_REASONED = (REPLIES[Probe.REASONED_ANSWER], REPLIES[Probe.REASONED_CALL])


def tokens_of(tokenizer: Tokenizer, eos_token_ids: Sequence[int]) -> Tokens:
    """`eos_token_ids` are those that the checkpoint's configuration lists."""
    controls = []
    stops = []
    for token, token_id in tokenizer.added_tokens.items():
        if not token.strip():
            continue
        if token_id in tokenizer.special_ids or _CONTROL_SHAPE.fullmatch(token):
            controls.append(token)
        if token_id in eos_token_ids or token_id == tokenizer.eos_token_id:
            stops.append(token)
    return Tokens(tokenizer.added_tokens, controls, stops)


def grammar_accepts(structural_tag: dict[str, Any], text: str) -> bool:
    """Whether the text is a whole output of the grammar, as llguidance reads it."""
    try:
        prepared = prepare_constraint(Constraint("structural_tag", json.dumps(structural_tag)), "llguidance")
    except RequestRejected:
        return False
    matchers, _ = build_matchers(prepared, byte_tokenizer())
    return any(matcher.consume_tokens(list(text.encode())) and matcher.is_accepting() for matcher in matchers)


@dataclass(frozen=True)
class _CallStyle:
    """How a message with calls has to be given, for the template to print it."""

    content: str | None = None  # if it has no text
    string_arguments: bool = False
    named_ids: bool = False  # as in functions.NAME:0, for a template that prints the id and not the name


class ProbeRenderer:
    """Prints the learner's probes. Unlike `History`, it works round nothing that the template does."""

    def __init__(self, jinja: Jinja, capabilities: TemplateCapabilities, effort: Effort) -> None:
        self._jinja = jinja
        self._capabilities = capabilities
        self._effort = effort
        self._prompts: dict[str, str] = {}
        self._style = self._find_call_style()

        # Some templates print only the last turn's reasoning, so they may read another key than was found.
        for key in (capabilities.reasoning_key, *REASONING_KEYS):
            self._reasoning_key = key
            self.prints_reasoning = any(reply.reasoning in self.conversation(reply) for reply in _REASONED)
            if self.prints_reasoning:
                break

    @property
    def source(self) -> str:
        return self._jinja.source

    def prompt(self, reply: Reply) -> str:
        key = repr((reply.tools, bool(reply.reasoning)))
        if key not in self._prompts:
            self._prompts[key] = self._render(reply, [], add_generation_prompt=True)
        return self._prompts[key]

    def conversation(self, reply: Reply, goes_on: bool = False) -> str:
        return self._conversation(reply, self._style, goes_on)

    def prompts_by_effort(self) -> list[str]:
        reasoned = REPLIES[Probe.REASONED_ANSWER]
        return [self._render(reasoned, [], True, level) for level in self._effort.levels]

    def _find_call_style(self) -> _CallStyle:
        """The first style in which a call is printed properly, or else the first in which it is printed."""
        printing = []
        for named_ids, string_arguments in product((False, True), repeat=2):
            turns = {}
            for content in ("", None):
                style = _CallStyle(content, string_arguments, named_ids)
                turn = self._conversation(REPLIES[Probe.CALL], style).rpartition(QUESTION)[2]
                if NAME in turn and VALUE in turn:
                    turns[style] = turn
            if not turns:
                continue
            # One kind of missing content may be printed, as an empty answer or as "None".
            style = min(turns, key=lambda style: len(turns[style]))
            is_python_dict = f"'{VALUE}'}}" in turns[style]
            is_quoted_twice = f'{VALUE}\\"' in turns[style]
            if not (is_python_dict or is_quoted_twice):
                return style
            printing.append(style)
        return printing[0] if printing else _CallStyle()

    def _conversation(self, reply: Reply, style: _CallStyle, goes_on: bool = False) -> str:
        turn: Turn = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            turn = with_reasoning(turn, self._reasoning_key, reply.reasoning)
        calls = []
        results = []
        for number, (name, arguments) in enumerate(reply.calls):
            call_id = f"functions.{name}:{number}" if style.named_ids else CALL_IDS[number]
            function = {
                "name": name,
                "arguments": json.dumps(arguments) if style.string_arguments else arguments,
            }
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "content": FOLLOW_UP, "tool_call_id": call_id, "name": name})
        if calls:
            turn = {**turn, "content": turn["content"] or style.content, "tool_calls": calls}

        turns = [turn]
        if goes_on:
            turns += results or [{"role": "user", "content": FOLLOW_UP}]
        return self._render(reply, turns, add_generation_prompt=False)

    def _render(
        self, reply: Reply, turns: list[Turn], add_generation_prompt: bool, effort: str | None = None
    ) -> str:
        turns = [{"role": "user", "content": QUESTION}, *turns]
        if self._capabilities.content_parts:
            turns = as_parts(turns)
        if effort is None:
            thinks = reply.reasoning or not self._effort.can_turn_off
            effort = "high" if thinks else "none"
        options = self._effort.options(effort)
        tools = []
        for tool in reply.tools:
            function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            tools.append({"type": "function", "function": function})
        # A template that fails on the tools may still print the calls.
        for offered in (tools, None) if tools else (None,):
            try:
                return self._jinja.render(turns, offered, add_generation_prompt, options)
            except Exception:
                continue
        return ""
