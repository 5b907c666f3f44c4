"""Maps a request's `reasoning_effort` to the variables that a template turns out to read."""

from typing import Any

from openai_frontend.models.template.capabilities import TemplateCapabilities, as_parts
from openai_frontend.models.template.jinja import Jinja

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_COMMON_LEVELS = ("low", "medium", "high")
_SWITCHES = ("enable_thinking", "thinking")  # the names that templates give to their reasoning switch


class Effort:
    """A template may have a switch for reasoning, levels of effort, both or neither."""

    def __init__(self, jinja: Jinja, capabilities: TemplateCapabilities) -> None:
        self._jinja = jinja
        self._probe_chat = [{"role": "user", "content": "Hello"}]
        if capabilities.content_parts:
            self._probe_chat = as_parts(self._probe_chat)
        self._switches = [name for name in _SWITCHES if self._has_switch(name)]
        self._levels = self._find_levels()

    def options(self, effort: str | None) -> dict[str, Any]:
        """The template's variables for a request's effort."""
        if effort is None:
            return {}
        wants_reasoning = effort != "none"
        options: dict[str, Any] = dict.fromkeys(self._switches, wants_reasoning)

        if wants_reasoning:
            levels = [level for level in self._levels if level != "none"]
        elif "none" in self._levels or not self._switches:
            levels = self._levels  # With no way to turn reasoning off, the lowest level comes nearest.
        else:
            levels = []
        if levels:
            options["reasoning_effort"] = _nearest(effort, levels)
        return options

    def _has_switch(self, name: str) -> bool:
        return self._render({name: True}) != self._render({name: False})

    def _find_levels(self) -> list[str]:
        """The levels that the template knows, lowest first."""
        switched_on = dict.fromkeys(self._switches, True)
        prompts = {level: self._render({"reasoning_effort": level, **switched_on}) for level in _LEVELS}
        if len(set(prompts.values())) == 1:
            return []
        known = {level for level in _LEVELS if prompts[level] and self._jinja.mentions(level)}
        # A template that prints any level that it is given need not name those that its model knows.
        if "zqlevel" in self._render({"reasoning_effort": "zqlevel", **switched_on}):
            known.update(_COMMON_LEVELS)
        return sorted(known, key=_LEVELS.index)

    def _render(self, options: dict[str, Any]) -> str:
        return self._jinja.try_render(self._probe_chat, None, **options)


def _nearest(effort: str, levels: list[str]) -> str:
    """The level nearest to the effort. A tie goes to the higher level, and an unknown effort is medium."""
    if effort not in _LEVELS:
        effort = "medium"
    wanted = _LEVELS.index(effort)
    return min(reversed(levels), key=lambda level: abs(_LEVELS.index(level) - wanted))
