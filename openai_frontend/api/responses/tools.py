"""The Responses API's kinds of tool, as the plain functions that a model knows, and back again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from openai_frontend.api.responses import schema
from openai_frontend.errors import missing, unsupported
from openai_frontend.generation.job import ToolChoice
from tool_parsers.tools import Tool

PlainTool = dict[str, Any]

SEARCH = "tool_search"
CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", SEARCH: "tool_search_call"}
FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


@dataclass(frozen=True, slots=True)
class Target:
    """A tool as the client knows it."""

    call_type: str
    name: str
    namespace: str | None = None


def flat_name(name: str, namespace: str | None) -> str:
    """The name that the model sees. It has no dot, which some models' formats read as their own prefix."""
    return f"{namespace}__{name}" if namespace else name


def plain_tools(tools: Iterable[schema.AnyTool]) -> list[PlainTool]:
    """The tools that the client runs, in the form that a response repeats. Hosted ones are left out."""
    plain = []
    for tool in tools:
        match tool:
            case schema.FunctionTool():
                plain.append({**vars(tool), "strict": bool(tool.strict)})
            case schema.Namespace():
                members = plain_tools(tool.tools)
                plain.append({**vars(tool), "description": tool.description or "", "tools": members})
            case schema.CustomTool() | schema.ToolSearch(execution="client"):
                plain.append(tool.model_dump(exclude_none=True))
    return plain


def functions_of(tools: Iterable[PlainTool]) -> Iterator[tuple[Tool, Target]]:
    for tool in tools:
        if tool["type"] == "namespace":
            preface = tool["description"]
            for member in tool["tools"]:
                yield _function(member, tool["name"], preface)
                preface = ""  # The namespace is described once, in its first tool.
        else:
            yield _function(tool, None, "")


def _function(tool: PlainTool, namespace: str | None, preface: str) -> tuple[Tool, Target]:
    name = tool.get("name", SEARCH)
    form = tool.get("format", {})
    paragraphs = [preface, tool.get("description")]
    if form.get("type") == "grammar":
        paragraphs.append(f"The input must match this {form['syntax']} grammar:\n{form['definition']}")
    function = Tool(
        flat_name(name, namespace),
        "\n\n".join(filter(None, paragraphs)) or None,
        FREE_TEXT if tool["type"] == "custom" else tool.get("parameters"),
        tool.get("strict", False),
    )
    return function, Target(CALL_TYPES[tool["type"]], name, namespace)


class Toolbox:
    def __init__(self, offered: list[PlainTool], loaded: Iterable[PlainTool]) -> None:
        """`offered` are the request's tools. `loaded` came in items, such as the results of a tool search.

        Of tools with one name, an offered one wins, and then the last that was loaded.
        """
        self.offered = offered
        pairs = list(functions_of(offered))
        offered_names = {function.name for function, _ in pairs}
        latest = {function.name: (function, target) for function, target in functions_of(loaded)}
        pairs += [pair for name, pair in latest.items() if name not in offered_names]
        self.functions = [function for function, _ in pairs]
        self._targets = {function.name: target for function, target in pairs}
        # Models and clients may write `name` or `namespace.name`. These are the flat names each can mean.
        self._meanings: dict[str, list[str]] = {}
        for flat, target in self._targets.items():
            if target.namespace:
                for alias in (target.name, f"{target.namespace}.{target.name}"):
                    self._meanings.setdefault(alias, []).append(flat)

    def target(self, called: str) -> Target:
        return self._targets.get(self._known_name(called)) or Target("function_call", called)

    def choice(self, given: str | schema.ToolSelection | None, parallel: bool) -> ToolChoice:
        if not isinstance(given, schema.ToolSelection):
            return ToolChoice(given or "auto", None, parallel)  # type: ignore[arg-type]
        if given.type != "allowed_tools":
            if given.type not in CALL_TYPES:
                raise unsupported("tool_choice", f"This server has no `{given.type[:50]}` tool to call.")
            return ToolChoice("required", self._names([given]), parallel=False)
        if given.tools is None:
            raise missing("tool_choice.tools")
        return ToolChoice(given.mode or "auto", self._names(given.tools), parallel)

    def _names(self, chosen: Sequence[schema.ChosenTool]) -> tuple[str, ...]:
        names: list[str] = []
        for tool in chosen:
            if tool.type == SEARCH:
                names.append(SEARCH)
            elif tool.type in CALL_TYPES and tool.name is None:
                raise missing("tool_choice.name")
            elif tool.type in CALL_TYPES:
                names.append(self._known_name(flat_name(tool.name or "", tool.namespace)))
        namespaces = {tool.name for tool in chosen if tool.type == "namespace" and tool.name}
        names += [name for name, target in self._targets.items() if target.namespace in namespaces]
        return tuple(names)

    def _known_name(self, name: str) -> str:
        """The flat name of the one tool that `name` can mean, or else `name` itself."""
        meanings = self._meanings.get(name, [])
        if name not in self._targets and len(meanings) == 1:
            return meanings[0]
        return name
