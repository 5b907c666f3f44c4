"""A conversation in the one form that every dialect produces, before a chat template renders it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tool_parsers.tools import Tool

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # as the client sent them: usually a JSON object, but possibly empty or broken


@dataclass(slots=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # wins over `add_generation_prompt`
    reasoning_effort: str | None = None  # "none" turns thinking off; any other level turns it on
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
