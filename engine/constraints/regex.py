"""Regular expressions as clients write them, in the Python and JavaScript manner."""

from __future__ import annotations

import re
from collections.abc import Iterable

from engine.errors import RequestRejected


def choice_regex(choices: Iterable[str]) -> str:
    """A regex for exactly these strings, escaped so that xgrammar and llguidance read it alike."""
    escapes = str.maketrans(
        {c: "\\" + c for c in "\\.^$|?*+()[]{}"} | {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
    )
    return "(" + "|".join(choice.translate(escapes) for choice in choices) + ")"


def rust_regex(pattern: str) -> str:
    """Escape what is plain text to a client, but an operator to llguidance's regex parser."""
    pieces = []
    in_class = False
    for piece in re.findall(r"\\.|.", pattern, re.DOTALL):
        if piece == "\\":
            raise RequestRejected("The regex ends with a lone backslash.")
        if piece in (r"\<", r"\>"):
            piece = piece[1]
        elif in_class and piece in ("[", "&", "~"):
            piece = "\\" + piece
        elif piece in ("[", "]"):
            in_class = piece == "["
        pieces.append(piece)
    return "".join(pieces)
