"""From a Messages request to a Job."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from openai_frontend.api.common.parts import placeholder
from openai_frontend.api.messages.schema import (
    CountTokensRequest,
    InputBlock,
    MessagesRequest,
    MessagesTool,
    ResultBlock,
)
from openai_frontend.api.messages.signature import omitted_reasoning
from openai_frontend.errors import InvalidRequest, missing, unsupported
from openai_frontend.generation.job import Job, Options, OutputFormat, ToolChoice
from openai_frontend.models.conversation import Conversation, Message, Role, ToolCall
from tool_parsers.tools import Tool

# Templates have no switch for a number of tokens, so a budget chooses the effort whose floor it reaches.
BUDGET_FLOORS = (("high", 16_384), ("medium", 4_096), ("low", 0))

T = TypeVar("T")
Blocks = list[tuple[str, InputBlock]]  # each with the name of its place in the request, for errors


def counting_job(body: CountTokensRequest) -> Job:
    return Job(model=body.model, input=_conversation(body), tool_choice=_tool_choice(body))


def job_of(body: MessagesRequest) -> Job:
    conversation = _conversation(body)
    output_format = _output_format(body)
    if output_format and conversation.continue_final_message:
        param = output_format.param
        raise InvalidRequest(f"`{param}` cannot be enforced on a prefilled assistant turn.", param)
    return Job(
        model=body.model,
        input=conversation,
        options=Options(
            max_tokens=body.max_tokens, temperature=body.temperature, top_p=body.top_p, top_k=body.top_k
        ),
        stop=body.stop_sequences or (),
        tool_choice=_tool_choice(body),
        output_format=output_format,
        params={"stop": "stop_sequences"},
    )


def _conversation(body: CountTokensRequest) -> Conversation:
    messages = []
    if body.system:
        messages += _turn("system", _blocks(body.system, "system"))
    # Neighbouring messages of one role are one turn.
    for role, run in groupby(enumerate(body.messages), lambda pair: pair[1].role):
        blocks: Blocks = []
        for index, message in run:
            blocks += _blocks(message.content, f"messages[{index}].content")
        if role == "assistant":
            messages.append(_assistant_turn(blocks))
        else:
            messages += _turn(role, blocks)
    if messages[-1] == Message("assistant"):
        messages.pop()  # An empty prefill asks for an ordinary turn.
    prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools or ()) if tool.is_custom]
    return Conversation(messages, tools, continue_final_message=prefilled, reasoning_effort=_effort(body))


def _blocks(content: str | Sequence[InputBlock], param: str) -> Blocks:
    if isinstance(content, str):
        return [(param, InputBlock(type="text", text=content))]
    return [(f"{param}[{index}]", block) for index, block in enumerate(content)]


def _turn(role: Role, blocks: Blocks) -> list[Message]:
    """Tool results come first, since templates want them straight after their calls."""
    messages = []
    texts = []
    for param, block in blocks:
        if block.type == "tool_result" and role == "user":
            call_id = _required(block.tool_use_id, f"{param}.tool_use_id")
            messages.append(Message("tool", _result_text(block), tool_call_id=call_id))
        else:
            texts.append(_message_text(block, param, role))
    if texts or not messages:
        messages.append(Message(role, "\n".join(texts)))
    return messages


def _assistant_turn(blocks: Blocks) -> Message:
    texts = []
    thoughts = []
    calls = []
    for param, block in blocks:
        if block.type == "thinking":
            thoughts.append(block.thinking or omitted_reasoning(block.signature or ""))
        elif block.type == "tool_use":
            call_id = _required(block.id, f"{param}.id")
            name = _required(block.name, f"{param}.name")
            arguments = "{}" if block.input is None else json.dumps(block.input, ensure_ascii=False)
            calls.append(ToolCall(call_id, name, arguments))
        elif block.type != "redacted_thinking":
            texts.append(_message_text(block, param, "assistant"))
    return Message("assistant", "\n".join(texts), _lines(*thoughts) or None, tuple(calls))


def _lines(*texts: str | None) -> str:
    """The texts that are not empty, one after another."""
    return "\n".join(text for text in texts if text)


def _message_text(block: InputBlock, param: str, role: Role) -> str:
    if block.type == "text":
        return _required(block.text, f"{param}.text")
    text = _readable(block)
    if text is None:
        raise unsupported(
            param, f"This server takes only text here, not `{block.type[:50]}` from the {role}."
        )
    return text


def _result_text(block: InputBlock) -> str:
    """Never fails: a client that is refused a tool's result sends it again for ever."""
    text = _joined(block)
    failed = block.is_error or block.status == "failed"
    if failed and text[:5].lower() != "error":
        return f"Error: {text}"
    return text


def _joined(block: ResultBlock) -> str:
    if isinstance(block.content, dict):
        return json.dumps(block.content, ensure_ascii=False)
    if not isinstance(block.content, list):
        return block.content or ""
    texts = []
    for part in block.content:
        text = _readable(part)
        texts.append(placeholder(part.type) if text is None else text)
    return "\n".join(texts)


def _readable(block: ResultBlock) -> str | None:
    """None for a block that is not made of text."""
    source = block.source
    if block.type == "text":
        return block.text or ""
    if block.type == "tool_reference":
        return f"The tool {block.tool_name} is available."
    if block.type == "search_result" and isinstance(source, str):
        return _lines(block.title, source, _joined(block))
    if block.type == "document" and isinstance(source, dict) and source.get("type") == "text":
        return _lines(block.title, str(source.get("data", "")))
    return None


def _tool(tool: MessagesTool, param: str) -> Tool:
    described = Tool(
        _required(tool.name, f"{param}.name"),
        tool.description,
        _required(tool.input_schema, f"{param}.input_schema"),
        bool(tool.strict),
    )
    if not tool.input_examples:
        return described
    examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples]
    return replace(described, description=_lines(tool.description, *examples))


def _tool_choice(body: CountTokensRequest) -> ToolChoice:
    choice = body.tool_choice
    if choice is None:
        return ToolChoice()
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "any":
        return ToolChoice("required", None, parallel)
    if choice.type != "tool":
        return ToolChoice(choice.type, None, parallel)
    name = _required(choice.name, "tool_choice.name")
    if any(tool.name == name and not tool.is_custom for tool in body.tools or ()):
        raise unsupported("tool_choice", f"{name[:100]!r} is one of Anthropic's own tools, which we lack.")
    return ToolChoice("required", (name,), parallel=False)


def _effort(body: CountTokensRequest) -> str | None:
    thinking = body.thinking
    if thinking and thinking.type == "disabled":
        return "none"
    if body.output_config and body.output_config.effort:
        return body.output_config.effort
    if thinking is None:
        return None
    if thinking.budget_tokens is None:
        return "medium"
    return next(effort for effort, floor in BUDGET_FLOORS if thinking.budget_tokens >= floor)


def _output_format(body: MessagesRequest) -> OutputFormat | None:
    wanted = body.output_config.format if body.output_config else None
    if wanted and body.output_format:
        raise InvalidRequest(
            "Give `output_config.format` or the older `output_format`, not both.", "output_format"
        )
    if body.output_format:
        return OutputFormat("json_schema", body.output_format.schema_, "output_format")
    if wanted:
        return OutputFormat("json_schema", wanted.schema_, "output_config.format")
    return None


def _required(value: T | None, param: str) -> T:
    if value is None:
        raise missing(param)
    return value
