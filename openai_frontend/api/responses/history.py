"""From a conversation's items to its messages. One turn of the model is several items, but one message."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from openai_frontend.api.responses.items import Item
from openai_frontend.api.responses.tools import SEARCH, flat_name, functions_of
from openai_frontend.models.conversation import Message, ToolCall


@dataclass(slots=True)
class _Reply:
    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> Message:
        return Message("assistant", "\n".join(self.texts), "\n".join(self.reasoning) or None, self.calls)


def messages_of(items: Sequence[Item]) -> list[Message]:
    turns: list[Message | _Reply] = []
    for item in items:
        match item["type"]:
            case "message" if item["role"] != "assistant":
                turns.append(Message(item["role"], _text(item["content"])))
            case "message":
                _reply(turns, is_call=False).texts.append(_text(item["content"]))
            case "reasoning":
                if text := _text(item["content"]) or _text(item["summary"]):
                    _reply(turns, is_call=False).reasoning.append(text)
            case "function_call" | "custom_tool_call" | "tool_search_call":
                _reply(turns, is_call=True).calls.append(_call(item))
            case "function_call_output" | "custom_tool_call_output":
                turns.append(Message("tool", _text(item["output"]), tool_call_id=item["call_id"]))
            case "tool_search_output":
                found = ", ".join(function.name for function, _ in functions_of(item["tools"]))
                text = f"These tools can now be called: {found}" if found else "No tools were found."
                turns.append(Message("tool", text, tool_call_id=item["call_id"]))
    return [turn.message() if isinstance(turn, _Reply) else turn for turn in turns]


def _reply(turns: list[Message | _Reply], *, is_call: bool) -> _Reply:
    """The reply that an item belongs to. An answer ends one, but nothing parts calls from results."""
    last = turns[-1] if turns else None
    if not isinstance(last, _Reply) or (last.texts and not last.calls and not is_call):
        last = _Reply()
        turns.append(last)
    return last


def _text(parts: str | Sequence[dict[str, Any]]) -> str:
    return parts if isinstance(parts, str) else "\n".join(part["text"] for part in parts)


def _call(item: Item) -> ToolCall:
    arguments = {"input": item["input"]} if item["type"] == "custom_tool_call" else item["arguments"]
    return ToolCall(
        item["call_id"] or "",
        flat_name(item.get("name", SEARCH), item.get("namespace")),
        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
    )
