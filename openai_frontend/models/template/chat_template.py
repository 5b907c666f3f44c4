"""A model's chat template, compiled and probed once, which renders any conversation into a prompt."""

from typing import Any

from jinja2 import TemplateError

from openai_frontend.errors import InvalidRequest
from openai_frontend.models.conversation import Conversation
from openai_frontend.models.template.capabilities import find_habits, plain_chat
from openai_frontend.models.template.effort import Effort
from openai_frontend.models.template.escaping import ControlTokenEscaper, new_seal
from openai_frontend.models.template.history import History
from openai_frontend.models.template.jinja import Jinja
from openai_frontend.models.text import RenderedPrompt, Tokenizer
from tool_parsers import Syntax

# What the request's own fields decide, and the arguments of `apply_chat_template` that no template sees.
_NOT_OPTIONS = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message"}
    | {"conversation", "chat_template", "tokenize"}
)


class ChatTemplate:
    """Safe to share between threads."""

    def __init__(self, source: str, tokenizer: Tokenizer, syntax: Syntax) -> None:
        self.source = source
        self._jinja = jinja = Jinja(source, tokenizer.hf.special_tokens_map)
        # Templates take other paths when they are given tools, so each case is probed.
        chat = find_habits(jinja, with_tools=False, native_calls=syntax.native)
        agent = find_habits(jinja, with_tools=True, native_calls=True) if syntax.native else chat
        self._quoter = ControlTokenEscaper(tokenizer, source, syntax.markers, plain_chat(jinja, chat))
        self._without_tools = History(chat, syntax, self._quoter)
        self._with_tools = History(agent, syntax, self._quoter)
        self._effort = Effort(jinja, chat)
        self._cut = new_seal()

    def render(self, conversation: Conversation) -> RenderedPrompt:
        _check(conversation)
        try:
            rendered = self._render(conversation, self._options(conversation))
        except InvalidRequest:
            raise
        except RecursionError as error:
            raise InvalidRequest(
                "The request is nested too deeply for the chat template.", "messages"
            ) from error
        except Exception as error:
            reason = self._quoter.prompt(str(error).replace(self._cut, "")).text[:500]
            message = f"The model's chat template refused the request: {reason}"
            raise InvalidRequest(message, self._culprit(conversation)) from error
        if conversation.continue_final_message:
            rendered = self._left_open(rendered)
        return self._quoter.prompt(rendered)

    def _render(self, conversation: Conversation, options: dict[str, Any]) -> str:
        if conversation.tools:
            try:
                return self._render_with(self._with_tools, conversation, options)
            except Exception as error:
                if _is_refusal(error) or not self._with_tools.habits.tools:
                    raise
                # Templates that print schemas in a notation of their own trip over many a valid one.
        return self._render_with(self._without_tools, conversation, options)

    def _render_with(self, history: History, conversation: Conversation, options: dict[str, Any]) -> str:
        continues = conversation.continue_final_message
        messages = history.messages(conversation.messages, conversation.tools, f"{self._cut} " * continues)
        opens_turn = conversation.add_generation_prompt and not continues
        return self._jinja.render(messages, history.tools(conversation.tools), opens_turn, options)

    def _options(self, conversation: Conversation) -> dict[str, Any]:
        options = self._effort.options(conversation.reasoning_effort)
        for name, value in conversation.template_kwargs.items():
            if name in _NOT_OPTIONS or name in self._jinja.reserved:
                raise InvalidRequest(f"chat_template_kwargs cannot set '{name}'.", "chat_template_kwargs")
            options[name] = self._quoter.data(value)
        return options

    def _culprit(self, conversation: Conversation) -> str:
        """The field without which the conversation renders."""
        if conversation.template_kwargs:
            try:
                self._render(conversation, self._effort.options(conversation.reasoning_effort))
            except Exception:
                return "messages"
            return "chat_template_kwargs"
        return "messages"

    def _left_open(self, rendered: str) -> str:
        """The prompt up to the end of the final message's text."""
        before, found, after = rendered.rpartition(self._cut)
        if not found:
            message = "The model's chat template does not print the final message, so it cannot be continued."
            raise InvalidRequest(message, "continue_final_message")
        before = before.replace(self._cut, "")
        # A template that trimmed the space after the cut would have trimmed the message's own.
        return before if after.startswith(" ") else before.rstrip()


def _check(conversation: Conversation) -> None:
    if not conversation.messages:
        raise InvalidRequest("There must be at least one message.", "messages")
    if conversation.continue_final_message and conversation.messages[-1].tool_calls:
        raise InvalidRequest("A message with tool calls cannot be continued.", "continue_final_message")


def _is_refusal(error: Exception) -> bool:
    """Whether the template called `raise_exception`, as against crashing."""
    return type(error) is TemplateError
