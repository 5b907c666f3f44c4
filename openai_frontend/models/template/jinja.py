"""A template compiled in transformers' own sandbox, with its filters, functions and tags."""

from collections.abc import Callable, Mapping
from typing import Any

from engine.errors import StartupError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0"})


class Jinja:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        environment = _compile_jinja_template("").environment.overlay()
        environment.getattr = _quick_getattr(environment)
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            reason = " ".join(str(error.message).split()).rstrip(".")
            raise StartupError(
                f"The chat template is broken at line {error.lineno}: {reason}. "
                "Give a working one with --chat-template."
            ) from error
        self._template.globals = dict(self._template.globals)  # a chain of maps is slow to copy per render
        self._variables = {"documents": None, **variables}
        self.source = source
        self.reserved = frozenset({*environment.globals, *variables})

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        options: Mapping[str, Any],
    ) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return str(self._template.render({**self._variables, **options, **given}))

    def attempt(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None, **options: Any
    ) -> str:
        """For probes: the prompt, or nothing if the template fails in any way."""
        try:
            return self.render(messages, tools, True, options)
        except Exception:
            return ""

    def mentions(self, word: str) -> bool:
        """Whether the word is a string literal of the template, and so more than text that it passes on."""
        return f"'{word}'" in self.source or f'"{word}"' in self.source


def _quick_getattr(environment: Any) -> Callable[[Any, str], Any]:
    """The sandbox's `a.b`, which is half the cost of rendering, with short cuts for what it always allows."""
    from jinja2.runtime import LoopContext

    checked_getattr, undefined = environment.getattr, environment.undefined
    namespace = environment.globals["namespace"]

    def quick_getattr(value: Any, name: str) -> Any:
        kind = type(value)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return value[name] if name in value else undefined(obj=value, name=name)
        if (kind is namespace and name[0] != "_") or (kind is LoopContext and name in _LOOP_POSITIONS):
            found = getattr(value, name, None)
            if type(found) in (str, bool, int):
                return found
        return checked_getattr(value, name)

    return quick_getattr
