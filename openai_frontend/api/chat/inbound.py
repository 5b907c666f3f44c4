"""From a chat request to a Job."""

from __future__ import annotations

import json
from collections.abc import Sequence

from openai_frontend.api.chat.schema import (
    AllowedToolsChoice,
    ChatMessage,
    ChatRequest,
    ContentPart,
    ConversationFields,
    FunctionName,
    NamedTool,
    PastFunctionCall,
    PastToolCall,
)
from openai_frontend.api.common.schema import unsupported
from openai_frontend.errors import InvalidRequest
from openai_frontend.generation.job import Job, ToolChoice
from openai_frontend.models.conversation import Conversation, Message, ToolCall
from tool_parsers.tools import Tool

TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def job_of(body: ChatRequest) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    params = {"max_tokens": "max_completion_tokens"} if body.max_completion_tokens else {}
    if body.functions:
        params |= {"tools": "functions", "tool_choice": "function_call"}
    return Job(
        input=conversation_of(body, body.messages),
        n=body.n or 1,
        tool_choice=_tool_choice(body),
        params=params,
        **body.job_fields(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        ),
    )


def conversation_of(body: ConversationFields, messages: Sequence[ChatMessage]) -> Conversation:
    if body.tools and body.functions:
        raise InvalidRequest("Give `tools` or the older `functions`, not both.", "functions")
    if body.continue_final_message and body.add_generation_prompt:
        message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
        raise InvalidRequest(message, "continue_final_message")
    functions = body.functions or [tool.function for tool in body.tools or ()]
    return Conversation(
        _messages(messages),
        [Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in functions],
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=bool(body.continue_final_message),
        reasoning_effort=body.reasoning_effort,
        template_kwargs=body.chat_template_kwargs or {},
    )


def _tool_choice(body: ChatRequest) -> ToolChoice:
    choice = body.tool_choice or body.function_call or "auto"
    parallel = body.parallel_tool_calls is not False and not body.functions
    if isinstance(choice, NamedTool):
        choice = choice.function
    if isinstance(choice, FunctionName):
        return ToolChoice("required", (choice.name,), parallel=False)
    if isinstance(choice, AllowedToolsChoice):
        allowed = choice.allowed_tools
        return ToolChoice(allowed.mode, tuple(tool.function.name for tool in allowed.tools), parallel)
    return ToolChoice(choice, None, parallel)


def _messages(messages: Sequence[ChatMessage]) -> list[Message]:
    converted = []
    function_call_id = None  # The older form has no ids: a result belongs to the call before it.
    for index, message in enumerate(messages):
        if message.audio:
            raise unsupported(f"messages[{index}].audio", "This server takes text only.")
        content = message.content or message.refusal or ""
        thoughts = []
        if message.role == "assistant" and isinstance(content, list):
            thoughts = [part.thinking for part in content if _is_thought(part)]
        text = content if isinstance(content, str) else _text_of(content, index, skip_thoughts=bool(thoughts))
        if message.role == "assistant":
            calls = [_call(call, index, number) for number, call in enumerate(message.tool_calls or ())]
            if message.function_call:
                function_call_id = f"call_{index}"
                calls.append(_function_call(function_call_id, message.function_call))
            reasoning = message.reasoning or message.reasoning_content or "\n".join(thoughts) or None
            converted.append(Message("assistant", text, reasoning, calls, name=message.name))
        elif message.role == "function":
            converted.append(Message("tool", text, tool_call_id=function_call_id, name=message.name))
        else:
            converted.append(
                Message(message.role, text, tool_call_id=message.tool_call_id, name=message.name)
            )
    return converted


def _is_thought(part: ContentPart) -> bool:
    return part.type == "thinking" and isinstance(part.thinking, str)


def _text_of(parts: Sequence[ContentPart], index: int, skip_thoughts: bool) -> str:
    texts = []
    for number, part in enumerate(parts):
        if skip_thoughts and _is_thought(part):
            continue
        text = part.refusal if part.type == "refusal" else part.text
        if part.type not in TEXT_PARTS or text is None:
            param = f"messages[{index}].content[{number}]"
            if part.type in TEXT_PARTS:
                raise InvalidRequest(f"`{param}` has no text.", param)
            raise unsupported(param, f"This server takes text only, not `{part.type[:50]}`.")
        texts.append(text)
    return "\n".join(texts)


def _call(call: PastToolCall, index: int, number: int) -> ToolCall:
    call_id = call.id or f"call_{index}_{number}"
    if call.function:
        return _function_call(call_id, call.function)
    if call.custom:
        return ToolCall(
            call_id, call.custom.name, json.dumps({"input": call.custom.input or ""}, ensure_ascii=False)
        )
    param = f"messages[{index}].tool_calls[{number}].function"
    raise InvalidRequest(f"Missing required parameter `{param}`.", param, code="missing_required_parameter")


def _function_call(call_id: str, call: PastFunctionCall) -> ToolCall:
    arguments = call.arguments or ""
    return ToolCall(
        call_id,
        call.name,
        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
    )
