"""Finds what a template can take, by rendering tiny conversations and looking for their text."""

from dataclasses import dataclass
from typing import Any

from openai_frontend.models.template.jinja import Jinja

Turn = dict[str, Any]

_PARAMETERS = {"type": "object", "properties": {"zqkey": {"type": "string", "description": "A word."}}}
_IDS = ("a1B2c3D4e", "f5G6h7I8j")


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """Each flag says that the template takes the thing and prints all of its text."""

    content_parts: bool  # content must be a list of text parts
    system: bool
    system_in_any_turn: bool  # and not only when the user spoke last
    leading_systems: bool
    later_system: bool
    developer: bool
    later_developer: bool
    repeated_users: bool
    repeated_assistants: bool
    assistant_first: bool
    no_user: bool
    empty_reply: str  # the least that an assistant message may say
    reasoning_key: str | None  # None where reasoning is a part of the content
    tools: bool
    bare_tools: bool  # with no description or parameters
    calls: bool
    string_arguments: bool  # arguments must be JSON text
    any_id: bool
    parallel_calls: bool
    text_with_calls: bool
    results: bool
    repeated_results: bool
    orphan_results: bool
    user_after_result: bool


def as_parts(messages: list[Turn]) -> list[Turn]:
    return [
        {**turn, "content": [{"type": "text", "text": turn["content"]}]}
        if isinstance(turn["content"], str)
        else turn
        for turn in messages
    ]


def with_reasoning(turn: Turn, key: str | None, reasoning: str) -> Turn:
    if key is not None:
        return {**turn, key: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": turn["content"]}]
    return {**turn, "content": parts}


def plain_chat(jinja: Jinja, habits: TemplateCapabilities) -> str:
    turns = _turns(*["system"] * habits.system, "user", "assistant", "user")
    return jinja.attempt(as_parts(turns) if habits.content_parts else turns)


def find_habits(jinja: Jinja, *, with_tools: bool, native_calls: bool) -> TemplateCapabilities:
    """Without `native_calls`, the template's own form of call is not the one parsed, and is not used."""
    probe = _Probe(jinja, with_tools and native_calls)
    user, reply, follow_up = _turns("user", "assistant", "user")
    calls = native_calls and probe.find_call_form()
    call = probe.call(0) if calls else {"role": "assistant", "content": "zqvalue0"}
    first, second = probe.result(0), probe.result(1)
    last = {"role": "assistant", "content": "zqlast"}
    results = (calls or jinja.mentions("tool")) and probe.keeps(user, call, first, last, follow_up)
    both = probe.call(0, 1) if calls else call
    developer = jinja.mentions("developer") and probe.takes("developer", "user", "assistant")
    return TemplateCapabilities(
        content_parts=probe.content_parts,
        system=probe.takes("system", "user"),
        system_in_any_turn=probe.takes("system", "user", "assistant"),
        leading_systems=probe.takes("system", "system", "user"),
        later_system=probe.takes("system", "user", "assistant", "system", "user", "system"),
        developer=developer,
        later_developer=developer and probe.takes("system", "developer", "user", "developer"),
        repeated_users=probe.takes("user", "user", "assistant", "user", "user"),
        repeated_assistants=probe.takes("user", "assistant", "assistant", "user"),
        assistant_first=all(
            probe.keeps(*system, *opening, user)
            for system in ([], _turns("system"))
            for opening in ([reply], [call, first, last] if results else [call])
        ),
        no_user=probe.takes("system") and probe.takes("assistant"),
        empty_reply="" if probe.keeps(user, {**reply, "content": ""}, follow_up) else " ",
        reasoning_key=probe.find_reasoning_key([user, reply], [user, call, first]),
        tools=probe.tools is not None,
        bare_tools=probe.takes_bare_tool(),
        calls=calls,
        string_arguments=probe.string_arguments,
        any_id=not calls or probe.takes_any_id(),
        parallel_calls=not calls or probe.keeps(user, both, *[first, second] * results),
        text_with_calls=probe.keeps(user, {**call, "content": "zqtext"}, *[first, last, follow_up] * results),
        results=results,
        repeated_results=results and probe.keeps(user, both, first, second),
        orphan_results=results and probe.keeps(user, first, reply, second, last),
        user_after_result=probe.keeps(user, call, first, follow_up),
    )


def _turns(*roles: str) -> list[Turn]:
    return [{"role": role, "content": f"zq{role}{number}"} for number, role in enumerate(roles)]


class _Probe:
    def __init__(self, jinja: Jinja, with_tools: bool) -> None:
        self._jinja = jinja
        self.tools: list[Turn] | None = None
        self.string_arguments = False
        self.content_parts = False
        if not self.takes("user", "assistant", "user"):
            self.content_parts = True
            self.content_parts = self.takes("user", "assistant", "user")
        if with_tools:
            function = {"name": "zqfunction", "description": "zqpurpose", "parameters": _PARAMETERS}
            self.tools = [{"type": "function", "function": function}]
            prompts = (self._render(_turns(*roles)) for roles in (["user"], ["system", "user"]))
            if not all(word in prompt for prompt in prompts for word in ("zqpurpose", "zqkey")):
                self.tools = None

    def takes(self, *roles: str) -> bool:
        return self.keeps(*_turns(*roles))

    def keeps(self, *turns: Turn) -> bool:
        prompt = self._render(list(turns))
        words = [turn["content"] for turn in turns]
        words += [f"zqvalue{number}" for turn in turns for number in range(len(turn.get("tool_calls", ())))]
        return all(word in prompt for word in words) and (self.tools is None or "zqpurpose" in prompt)

    def call(self, *numbers: int) -> Turn:
        calls = []
        for number in numbers:
            value = f"zqvalue{number}"
            arguments = f'{{"zqkey": "{value}"}}' if self.string_arguments else {"zqkey": value}
            function = {"name": "zqfunction", "arguments": arguments}
            calls.append({"id": _IDS[number], "type": "function", "function": function})
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def result(self, number: int) -> Turn:
        content = f"zqresult{number}"
        return {"role": "tool", "content": content, "tool_call_id": _IDS[number], "name": "zqfunction"}

    def find_call_form(self) -> bool:
        """Whether calls are printed. Arguments go as a dict, unless that fails or comes out as Python."""
        for self.string_arguments in (False, True):
            prompt = self._render([*_turns("user"), self.call(0)])
            if "zqvalue0" in prompt and "{'zqkey': 'zqvalue0'}" not in prompt:
                # Some templates frame only the first turn of calls, which shows in the later ones' lost text.
                first, second = ({**self.call(0), "content": text} for text in ("zqearly", "zqlate"))
                prompt = self._render([*_turns("user"), first, self.result(0), second, self.result(0)])
                return "zqlate" in prompt or "zqearly" not in prompt
        self.string_arguments = False
        return False

    def find_reasoning_key(self, *chats: list[Turn]) -> str | None:
        for key in ("reasoning_content", "thinking", "reasoning", None):
            for user, reply, *rest in chats:
                prompt = self._render([user, with_reasoning(reply, key, "zqthought"), *rest])
                if "zqthought" in prompt and (key or '"zqthought"' not in prompt.replace("'", '"')):
                    return key
        return "reasoning_content"

    def takes_any_id(self) -> bool:
        call = self.call(0)
        call["tool_calls"][0]["id"] = "call_0a1b2c3d4e5f"
        return self.keeps(*_turns("user"), call)

    def takes_bare_tool(self) -> bool:
        turns = _turns("user")
        tools = [{"type": "function", "function": {"name": "zqfunction"}}]
        return "zqfunction" in self._jinja.attempt(as_parts(turns) if self.content_parts else turns, tools)

    def _render(self, turns: list[Turn]) -> str:
        return self._jinja.attempt(as_parts(turns) if self.content_parts else turns, self.tools)
