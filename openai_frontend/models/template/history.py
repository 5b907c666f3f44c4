"""Rewrites a conversation into messages that a template takes whole, changing no more than it must."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from openai_frontend.errors import InvalidRequest
from openai_frontend.models.conversation import Message
from openai_frontend.models.template.calls import STANDS_IN, CallWriter
from openai_frontend.models.template.capabilities import TemplateCapabilities, Turn, as_parts, with_reasoning
from openai_frontend.models.template.escaping import ControlTokenEscaper
from tool_parsers import Syntax
from tool_parsers.tools import Tool

_INSTRUCTING = ("system", "developer")
_REASONING = "reasoning_content"


class History:
    def __init__(self, habits: TemplateCapabilities, syntax: Syntax, quoter: ControlTokenEscaper) -> None:
        self.habits = habits
        self._syntax = syntax
        self._quoter = quoter
        self._calls = CallWriter(habits, syntax, quoter)

    def messages(self, messages: Sequence[Message], tools: Sequence[Tool], tail: str) -> list[Turn]:
        """`tail` is added to the text of the last message."""
        turns = self._turns(messages)
        if tools and not self.habits.tools:
            description = self._syntax.describe_tools([self._quoted(tool) for tool in tools])
            if turns and turns[0]["role"] in _INSTRUCTING:
                turns[0]["content"] = _paragraphs([turns[0]["content"], description])
            else:
                turns.insert(0, {"role": "system", "content": description})
        turns = self._alternate(self._place_instructions(turns))
        if tail:
            if messages[-1].role in _INSTRUCTING and turns[-1]["role"] not in _INSTRUCTING:
                message = "The model's chat template cannot continue a system message in this place."
                raise InvalidRequest(message, "continue_final_message")
            turns[-1]["content"] += tail
        if (key := self.habits.reasoning_key) != _REASONING:
            for index, turn in enumerate(turns):
                if reasoning := turn.pop(_REASONING, None):
                    turns[index] = with_reasoning(turn, key, reasoning)
        return as_parts(turns) if self.habits.content_parts else turns

    def tools(self, tools: Sequence[Tool]) -> list[Turn] | None:
        """None and not an empty list, which some templates take for tool mode."""
        if not tools or not self.habits.tools:
            return None
        return [{"type": "function", "function": self._function(self._quoted(tool))} for tool in tools]

    def _quoted(self, tool: Tool) -> Tool:
        name, description, parameters = self._quoter.data((tool.name, tool.description, tool.parameters))
        return replace(tool, name=name, description=description, parameters=parameters)

    def _function(self, tool: Tool) -> Turn:
        function: Turn = {"name": tool.name}
        if tool.description is not None or not self.habits.bare_tools:
            function["description"] = tool.description or ""
        if tool.parameters is not None or not self.habits.bare_tools:
            function["parameters"] = tool.parameters or {"type": "object", "properties": {}}
        return function

    def _turns(self, messages: Sequence[Message]) -> list[Turn]:
        turns: list[Turn] = []
        index = calls_so_far = 0
        while index < len(messages):
            message = messages[index]
            index += 1
            if message.role == "tool":
                turns.append(self._calls.orphan(message))
            elif message.role == "assistant" and message.tool_calls:
                start = index
                while index < len(messages) and messages[index].role == "tool":
                    index += 1
                results = list(messages[start:index])
                turns += self._calls.exchange(self._turn(message), message.tool_calls, results, calls_so_far)
                calls_so_far += len(message.tool_calls)
            else:
                turns.append(self._turn(message))
        return turns

    def _turn(self, message: Message) -> Turn:
        quote = self._quoter.text if message.role == "user" else self._quoter.own_text
        turn = {"role": message.role, "content": quote(message.content)}
        if message.name:
            turn["name"] = self._quoter.text(message.name)
        if message.reasoning:
            turn[_REASONING] = self._quoter.text(message.reasoning)
        return turn

    def _place_instructions(self, turns: list[Turn]) -> list[Turn]:
        """Leave system and developer messages in place if the template allows, else gather them first."""
        habits = self.habits
        places = [index for index, turn in enumerate(turns) if turn["role"] in _INSTRUCTING]
        if not places:
            return turns
        for index in places:
            if not (habits.later_developer or (habits.developer and places == [0])):
                turns[index]["role"] = "system"
        all_lead = places[-1] == len(places) - 1
        has_system = habits.system and (habits.system_in_any_turn or turns[-1]["role"] == "user")
        if has_system and (places == [0] or (habits.leading_systems if all_lead else habits.later_system)):
            return turns
        text = _paragraphs([turns[index]["content"] for index in places])
        rest = [turn for turn in turns if turn["role"] not in _INSTRUCTING]
        if has_system:
            return [{"role": "system", "content": text}, *rest]
        if rest and rest[0]["role"] == "user":
            return [{**rest[0], "content": _paragraphs([text, rest[0]["content"]])}, *rest[1:]]
        return [{"role": "user", "content": text}, *rest]

    def _alternate(self, turns: list[Turn]) -> list[Turn]:
        """Join neighbours, or put an empty turn between them, where roles must take turns."""
        habits = self.habits
        result: list[Turn] = []
        previous = None  # the last role that was no instruction
        for turn in self._joined(turns):
            role = turn["role"]
            if role == "user":
                repeats = previous == "user" and not habits.repeated_users
                if repeats or (previous == "tool" and not habits.user_after_result):
                    result.append({"role": "assistant", "content": habits.empty_reply})
            elif role not in _INSTRUCTING:
                repeats = role == previous == "assistant" and not habits.repeated_assistants
                if repeats or (previous is None and not habits.assistant_first):
                    result.append({"role": "user", "content": ""})
                if role == "assistant" and not turn["content"] and "tool_calls" not in turn:
                    turn["content"] = habits.empty_reply
            if "tool_calls" in turn and habits.results and not habits.user_after_result:
                previous = "tool"  # Answered or not, such a template does not count a call as the reply.
            elif role not in _INSTRUCTING:
                previous = role
            result.append(turn)
        asked = [not turn.pop(STANDS_IN, False) for turn in result if turn["role"] == "user"]
        if not habits.no_user and not any(asked) and (habits.repeated_users or not asked):
            first = next(
                (at for at, turn in enumerate(result) if turn["role"] not in _INSTRUCTING), len(result)
            )
            result.insert(first, {"role": "user", "content": ""})
        return result

    def _joined(self, turns: list[Turn]) -> list[Turn]:
        joined: list[Turn] = []
        for kind, group in groupby(turns, self._joining_kind):
            run = list(group)
            if kind is None or len(run) == 1:
                joined += run
                continue
            joined.append({**run[0], "content": _paragraphs([turn["content"] for turn in run])})
            if reasoning := _paragraphs([turn.get(_REASONING, "") for turn in run]):
                joined[-1][_REASONING] = reasoning
        return joined

    def _joining_kind(self, turn: Turn) -> str | None:
        """Neighbours of one kind become one message. None is for those that stay apart."""
        habits, role = self.habits, turn["role"]
        if role == "user":
            return "user" if not habits.repeated_users else "result" if STANDS_IN in turn else None
        if role == "assistant":
            return None if habits.repeated_assistants or "tool_calls" in turn else role
        return role if role == "tool" and not habits.repeated_results else None


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
