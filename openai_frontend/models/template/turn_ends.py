"""Finds the tokens with which a chat template ends an assistant's turn, by rendering tiny conversations.

A checkpoint's generation_config.json should list them, but it is often missing or incomplete. The model then
runs on into turns that it invents.
"""

import re
from collections.abc import Sequence

from openai_frontend.errors import InvalidRequest
from openai_frontend.models.conversation import Conversation, Message, ToolCall
from openai_frontend.models.template.chat_template import ChatTemplate
from openai_frontend.models.text import Tokenizer
from openai_frontend.models.text.finder import TokenFinder
from tool_parsers import Syntax, Tool, choose_syntax

_QUESTION = Message("user", "zqquestion")
_REPLY = Message("assistant", "zqreply")
_REASONED_REPLY = Message("assistant", "zqreply", reasoning="zqthought")
_FOLLOW_UP = Message("user", "zqnext")
_CALL = Message("assistant", tool_calls=[ToolCall("a1B2c3D4e", "zqfunction", '{"zqkey": "zqreply"}')])
_RESULT = Message("tool", "zqnext", tool_call_id="a1B2c3D4e")
_TOOL = Tool("zqfunction", "A function.", {"type": "object", "properties": {"zqkey": {"type": "string"}}})

# Converted checkpoints do not always mark their control tokens as special, so their shape counts too.
_CONTROL_SHAPE = re.compile(r"<[|｜].*>|<.*[|｜]>|<(start|end)_of_\w+>")


def turn_end_ids(template: ChatTemplate, tokenizer: Tokenizer) -> list[int]:
    """The tokens that follow an answer or a tool call. A template may have none."""
    # The template's own format matters here, whichever parser the operator has named.
    syntax = choose_syntax(template.source, tokenizer.added_tokens)
    probe = _TurnProbe(template, _control_tokens(tokenizer, syntax))

    # Some formats write a turn as several messages. A token that closes the reasoning must not end the turn,
    # even if it also closes a past answer, as harmony's <|end|> does.
    separators = set(probe.controls_between([_REASONED_REPLY], "zqthought", "zqreply"))
    if syntax.reasoning is not None:
        separators.add(syntax.reasoning.close)

    # Each case is an assistant message, the message after it, and the tools on offer.
    cases: list[tuple[Message, Message, list[Tool]]] = [(_REPLY, _FOLLOW_UP, [])]
    # In a call format that we do not know, a call's own closing marker would pass for the end of the turn.
    if syntax.native and syntax.form.trigger in probe.render([_CALL], [_TOOL]):
        cases.append((_CALL, _RESULT, [_TOOL]))
    ends = []
    for reply, next_message, tools in cases:
        at_the_end = probe.controls_between([reply], "zqreply", "zqnext", tools)
        candidates = [token for token in at_the_end if token not in separators]
        if candidates:
            ends.append(candidates[0])
        # A past turn may end differently. GLM closes no turn, so its model writes the next role's token.
        in_the_past = probe.controls_between([reply, next_message], "zqreply", "zqnext", tools)
        if in_the_past and in_the_past[0] not in separators:
            ends.append(in_the_past[0])
    return [tokenizer.added_tokens[token] for token in dict.fromkeys(ends)]


def _control_tokens(tokenizer: Tokenizer, syntax: Syntax) -> list[str]:
    """The tokens that could end a turn. The markers of a tool call cannot, since another call may follow."""
    call_markers = "\n".join(marker for form in syntax.family.forms for marker in form.markers)
    tokens = []
    for token, token_id in tokenizer.added_tokens.items():
        is_control = token_id in tokenizer.special_ids or _CONTROL_SHAPE.fullmatch(token)
        if is_control and token.strip() and token not in call_markers:
            tokens.append(token)
    return tokens


class _TurnProbe:
    def __init__(self, template: ChatTemplate, controls: list[str]) -> None:
        self._template = template
        self._controls = TokenFinder(controls)

    def render(self, messages: list[Message], tools: Sequence[Tool]) -> str:
        """The prompt for a question and then these messages, or nothing if the template refuses them."""
        conversation = Conversation([_QUESTION, *messages], tools, add_generation_prompt=False)
        try:
            return self._template.render(conversation).text
        except InvalidRequest:
            return ""

    def controls_between(
        self, messages: list[Message], start: str, end: str, tools: Sequence[Tool] = ()
    ) -> list[str]:
        """The control tokens after the word `start`, up to the word `end` or the end of the prompt."""
        _, found, rest = self.render(messages, tools).rpartition(start)
        if not found:
            return []
        between = rest.partition(end)[0]
        return [token for _, token in self._controls.scan(between)]
