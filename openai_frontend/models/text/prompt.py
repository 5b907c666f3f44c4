"""A rendered prompt, which remembers where a client's text only looks like a control token."""

import re
from dataclasses import dataclass

_SURROGATE = re.compile("[\ud800-\udfff]")
_WINDOW = 1 << 15  # `re` holds the GIL, so one call covers no more characters than this


@dataclass(frozen=True, slots=True)
class RenderedPrompt:
    text: str
    escaped: tuple[int, ...] = ()  # ascending offsets at which a token's spelling is encoded as plain text


def well_formed(text: str) -> str:
    """The text, at the same length, with U+FFFD for each lone surrogate. JSON can carry one; UTF-8 cannot."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        windows = (text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW))
        return "".join(_SURROGATE.sub("\ufffd", window) for window in windows)
    return text
