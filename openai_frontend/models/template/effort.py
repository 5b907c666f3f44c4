"""Maps `reasoning_effort` to whichever switches a template turns out to have."""

from typing import Any

from openai_frontend.models.template.capabilities import TemplateCapabilities, as_parts
from openai_frontend.models.template.jinja import Jinja

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")


class Effort:
    def __init__(self, jinja: Jinja, habits: TemplateCapabilities) -> None:
        turns = [{"role": "user", "content": "Hello"}]
        chat = as_parts(turns) if habits.content_parts else turns

        def render(**options: Any) -> str:
            return jinja.attempt(chat, None, **options)

        self._switches = [name for name in _SWITCHES if render(**{name: True}) != render(**{name: False})]
        switched_on = dict.fromkeys(self._switches, True)
        prompts = {level: render(reasoning_effort=level, **switched_on) for level in _LEVELS}
        self._levels = [level for level in _LEVELS if prompts[level] and jinja.mentions(level)]
        if len(set(prompts.values())) == 1:
            self._levels = []
        elif "zqlevel" in render(reasoning_effort="zqlevel", **switched_on):
            # It prints whatever it is given, so offer it the levels that every such model knows.
            self._levels = sorted({*self._levels, "low", "medium", "high"}, key=_LEVELS.index)

    def options(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        options: dict[str, Any] = dict.fromkeys(self._switches, effort != "none")
        levels = [level for level in self._levels if level != "none" or effort == "none"]
        if levels and (effort != "none" or "none" in levels or not self._switches):
            wanted = _LEVELS.index(effort if effort in _LEVELS else "medium")
            # Of two that are as near, the higher.
            options["reasoning_effort"] = min(
                levels[::-1], key=lambda each: abs(_LEVELS.index(each) - wanted)
            )
        return options
