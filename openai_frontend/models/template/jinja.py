"""A template compiled in transformers' own sandbox, with its filters, functions and tags."""

from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateSyntaxError

from openai_frontend.errors import StartupError
from openai_frontend.models.template.speedups import end_idle_loops, quick_getattr
from openai_frontend.private_names import require_private_names


class Jinja:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are the same in every render, such as `bos_token`."""
        environment = _transformers_environment().overlay()
        environment.getattr = quick_getattr(environment)
        try:
            self._template = environment.from_string(end_idle_loops(environment.parse(source)))
        except TemplateSyntaxError as error:
            reason = " ".join(str(error.message).split()).rstrip(".")
            raise StartupError(
                f"The chat template is broken at line {error.lineno}: {reason}. "
                "Give a working one with --chat-template."
            ) from error
        # Each render copies the globals, which is slow for the ChainMap that Jinja keeps them in.
        self._template.globals = dict(self._template.globals)
        self._variables = {"documents": None, **variables}
        self.source = source
        self.reserved = frozenset({*environment.globals, *variables})  # names that a request may not set

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        options: Mapping[str, Any],
    ) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return str(self._template.render({**self._variables, **options, **given}))

    def try_render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None, **options: Any
    ) -> str:
        """For probes: the prompt, or an empty string if the template fails in any way."""
        try:
            return self.render(messages, tools, True, options)
        except Exception:
            return ""

    def mentions(self, word: str) -> bool:
        """Whether the word is a string literal in the template, which suggests that it is handled there."""
        return f"'{word}'" in self.source or f'"{word}"' in self.source


def _transformers_environment() -> Any:
    """The sandbox that templates are written for. transformers has no public way to get it."""
    from transformers.utils import chat_template_utils

    require_private_names("transformers", chat_template_utils, "_compile_jinja_template")
    return chat_template_utils._compile_jinja_template("").environment
