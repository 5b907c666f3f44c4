"""The parts of a message's content. Models read only text, so any other part is refused or replaced."""

from __future__ import annotations

from pydantic import Field

from openai_frontend.api.common.validation import Schema
from openai_frontend.errors import InvalidRequest, unsupported

TEXT_TYPES = ("text", "input_text", "output_text", "refusal")


class Part(Schema):
    type: str = Field(description="A kind of text, or `refusal`. Images, audio and files are refused.")
    text: str | None = None
    refusal: str | None = None


def text_of(part: Part, param: str) -> str:
    """The text of a part of a message. `param` says where the part is in the request."""
    if part.type not in TEXT_TYPES:
        raise not_text(part.type, param)
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise InvalidRequest(f"`{param}` has no text.", param)
    return text


def not_text(kind: str, param: str) -> InvalidRequest:
    return unsupported(param, f"This server takes text only, not `{kind[:50]}`.")


def placeholder(kind: str) -> str:
    """What the model sees of a tool result's part that is not text.

    Such a part is never refused, because an agent would then send it again for ever.
    """
    return f"[{kind[:50]} omitted: this model reads only text]"
