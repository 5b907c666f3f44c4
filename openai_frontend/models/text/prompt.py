"""A rendered prompt, which remembers where a client's text only looks like a control token."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RenderedPrompt:
    text: str
    quoted: tuple[int, ...] = ()  # ascending offsets at which a token's spelling is to be read as plain text


def well_formed(text: str) -> str:
    """The text, at the same length, with U+FFFD for each lone surrogate. JSON can carry one; UTF-8 cannot."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            step = 1 << 15
            pieces = (text[at : at + step] for at in range(0, len(text), step))
            return "".join(re.sub("[\ud800-\udfff]", "\ufffd", piece) for piece in pieces)
    return text
