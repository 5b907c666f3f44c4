"""Writes past tool calls and their results in the form that a template takes."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from openai_frontend.models.conversation import Message, ToolCall
from openai_frontend.models.json_text import parse_json, repair_json
from openai_frontend.models.template.capabilities import TemplateCapabilities, Turn
from openai_frontend.models.template.escaping import ControlTokenEscaper
from tool_parsers import Syntax

STANDS_IN = "stands_in"  # the key that marks a user's turn which is really a tool's result

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class CallWriter:
    def __init__(self, habits: TemplateCapabilities, syntax: Syntax, quoter: ControlTokenEscaper) -> None:
        self._habits = habits
        self._syntax = syntax
        self._quoter = quoter
        sample = syntax.call_id("zqname", 0)
        self._named_ids = "zqname" in sample
        self._short_ids = not habits.any_id or bool(_SHORT_ID.fullmatch(sample))

    def exchange(
        self, turn: Turn, calls: Sequence[ToolCall], results: list[Message], number: int
    ) -> list[Turn]:
        """An assistant's turn with its calls, then their results. `number` calls came before these."""
        habits = self._habits
        ids = [self._id(call.id, call.name, number + index) for index, call in enumerate(calls)]
        answers, orphans = _match(calls, results)
        written = {
            index: self._result(result, calls[index].name, ids[index], habits.results)
            for index, result in answers.items()
        }
        if not habits.calls:
            texts = [turn["content"], *map(self._call_text, calls)]
            turns = [{**turn, "content": "\n".join(filter(None, texts))}, *written.values()]
        else:
            entries = [self._call(call, call_id) for call, call_id in zip(calls, ids, strict=True)]
            turns = []
            if turn["content"] and not habits.text_with_calls:
                turns.append({"role": "assistant", "content": turn["content"]})
                turn = {**turn, "content": ""}
            if habits.parallel_calls:
                turns += [{**turn, "tool_calls": entries}, *written.values()]
            else:
                for index, entry in enumerate(entries):
                    turns.append({**turn, "tool_calls": [entry]})
                    turns += [written[index]] if index in written else []
                    turn = {"role": "assistant", "content": ""}
        # Among answered calls, templates look results up by id, and lose one that has no call.
        return turns + [self._result(orphan, orphan.name, "", False) for orphan in orphans]

    def orphan(self, result: Message) -> Turn:
        """A result whose call is not just before it, as when a client has trimmed its history."""
        call_id = result.tool_call_id or ""
        call_id = _short(call_id) if self._short_ids else self._quoter.text(call_id)
        return self._result(result, result.name, call_id, self._habits.orphan_results)

    def _id(self, given: str, name: str, number: int) -> str:
        """The same for the same history, so that a prompt's start stays the same from turn to turn."""
        if self._named_ids:
            return self._quoter.text(self._syntax.call_id(name, number))
        given = given or f"call_{number}"
        return _short(given) if self._short_ids else self._quoter.text(given)

    def _call(self, call: ToolCall, call_id: str) -> Turn:
        arguments: Any = _as_object(call.arguments)
        if self._habits.string_arguments:
            arguments = call.arguments if arguments else "{}"
        function = {"name": self._quoter.text(call.name), "arguments": self._quoter.data(arguments)}
        return {"id": call_id, "type": "function", "function": function}

    def _call_text(self, call: ToolCall) -> str:
        arguments = json.dumps(self._quoter.data(_as_object(call.arguments)), ensure_ascii=False)
        return self._syntax.write_call(self._quoter.text(call.name), arguments)

    def _result(self, result: Message, name: str | None, call_id: str, has_role: bool) -> Turn:
        content = self._quoter.text(result.content)
        if not has_role:
            return {
                "role": "user",
                "content": f"<tool_response>\n{content}\n</tool_response>",
                STANDS_IN: True,
            }
        name = self._quoter.text(name or "tool")
        return {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}


def _match(calls: Sequence[ToolCall], results: list[Message]) -> tuple[dict[int, Message], list[Message]]:
    """The result of each call that has one, in the calls' order, and the results left over.

    Few templates print ids, so the order is all that tells a model which result is which. A result with no
    id, or an unknown one, goes to the first call that has no other.
    """
    waiting: dict[str | None, list[int]] = {}
    for index in reversed(range(len(calls))):
        waiting.setdefault(calls[index].id, []).append(index)
    answers, strays = {}, []
    for result in results:
        if indexes := waiting.get(result.tool_call_id):
            answers[indexes.pop()] = result
        else:
            strays.append(result)
    unanswered = [index for index in range(len(calls)) if index not in answers]
    answers.update(zip(unanswered, strays, strict=False))
    return dict(sorted(answers.items())), strays[len(unanswered) :]


def _as_object(arguments: str) -> dict[str, Any]:
    """A call's arguments as an object. Never fails: a client would resend a refused history for ever."""
    if not arguments.strip():
        return {}
    try:
        value = _read(arguments)
    except ValueError:
        value = arguments
    if value is None:
        return {}
    if isinstance(value, dict):
        return value
    return {"arguments": value}


def _read(arguments: str) -> Any:
    """The value of JSON text, which a client may have cut short in mid-call, or encoded twice."""
    value = repair_json(arguments.strip())
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return parse_json(value, lenient=True)
    if value == {}:
        # If the repair kept nothing of a broken text, this raises, and the text itself is kept.
        return parse_json(arguments, lenient=True)
    return value


def _short(call_id: str) -> str:
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
