"""Which tools a job offers, and the constraint that enforces its tool choice and output format."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.errors import RequestRejected
from engine.protocol import Constraint
from openai_frontend.errors import InvalidRequest
from openai_frontend.generation.job import Job, OutputFormat
from openai_frontend.generation.sampling import missing_feature
from openai_frontend.models.conversation import Conversation
from openai_frontend.models.served import GeneratingModel
from tool_parsers import output_grammar
from tool_parsers.tools import Tool

ANSWER_KEYS = {"json_schema": "json_schema", "regex": "pattern", "grammar": "grammar"}


def callable_tools(job: Job) -> Sequence[Tool]:
    """The tools that the model may call in this turn."""
    tools = job.input.tools if isinstance(job.input, Conversation) else ()
    choice = job.tool_choice
    if choice.mode == "none":
        return ()
    if choice.names is not None:
        if unknown := set(choice.names).difference(tool.name for tool in tools):
            param = job.param("tool_choice")
            raise InvalidRequest(
                f"`{param}` names the tool {min(unknown)!r}, which the request does not offer.", param
            )
        tools = [tool for tool in tools if tool.name in choice.names]
    if choice.mode == "required" and not tools:
        raise InvalidRequest("`tool_choice` requires a call, but the request offers no tools.", "tool_choice")
    return tools


def is_constrained(job: Job, tools: Sequence[Tool]) -> bool:
    return bool(job.output_format or job.tool_choice.mode == "required" or any(tool.strict for tool in tools))


def build_constraint(job: Job, model: GeneratingModel, tools: Sequence[Tool], prompt_tail: str) -> Constraint:
    """The checked constraint of a job that `is_constrained`. Compiles grammars, so it may take a while."""
    answer, required = job.output_format, job.tool_choice.mode == "required"
    param = job.param("tool_choice") if required else answer.param if answer else job.param("tools")
    if job.options.ignore_eos:
        raise InvalidRequest(f"`ignore_eos` cannot be honoured together with `{param}`.", "ignore_eos")
    chat = job.input if isinstance(job.input, Conversation) else None
    if (answer or required) and chat and chat.continue_final_message and chat.messages[-1].content:
        reason = "cannot be enforced on a message that has already begun"
        raise InvalidRequest(f"`{param}` {reason}, as `continue_final_message` asks.", param)
    constraint = _checked(_answer_constraint(answer), answer.param) if answer else None
    if constraint is None or tools or (chat and model.syntax.reasons):
        grammar = output_grammar(
            model.syntax,
            prompt_tail,
            [_enforceable(tool, job.param("tools")) if required or tool.strict else tool for tool in tools],
            required=required,
            # A model that never learnt to call tools cannot tell when to stop, if calls are all it may write.
            parallel=job.tool_choice.parallel and (model.syntax.native or not required),
            answer={"type": answer.kind, ANSWER_KEYS[answer.kind]: answer.value} if answer else None,
        )
        constraint = _checked(
            Constraint("structural_tag", json.dumps(grammar)), job.param("tools") if tools else param
        )
    if constraint.kind not in model.engine.description.features:
        raise missing_feature(model, constraint.kind, param if required or answer else "strict")
    return constraint


def _answer_constraint(answer: OutputFormat) -> Constraint:
    return Constraint(
        answer.kind, answer.value if isinstance(answer.value, str) else json.dumps(answer.value)
    )


def _enforceable(tool: Tool, param: str) -> Tool:
    """A tool is never refused for a keyword that no grammar can express: the rest of it is enforced."""
    from engine.constraints.check import relax_schema

    if not tool.parameters:
        return tool
    try:
        parameters: dict[str, Any] = relax_schema(dict(tool.parameters))
    except RequestRejected as error:
        raise InvalidRequest(
            f"The parameters of the tool {tool.name!r} cannot be enforced: {error}", param
        ) from error
    return replace(tool, parameters=parameters)


def _checked(constraint: Constraint, param: str) -> Constraint:
    from engine.constraints.check import check_constraint

    try:
        check_constraint(constraint)
    except RequestRejected as error:
        raise InvalidRequest(f"`{param}` cannot be enforced: {error}", param) from error
    return constraint
