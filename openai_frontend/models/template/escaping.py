"""Keeps a client's text from becoming control tokens.

Before rendering, a seal goes after the first character of each control token that the client spelled. The
template then sees no marker there. Afterwards the seals come out, and their places tell the encoder what to
read as plain text. A seal is a random number that never leaves the process: digits pass unchanged through
`tojson`, `trim`, `upper` and Python's `repr`.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

from openai_frontend.models.text import RenderedPrompt, Tokenizer
from openai_frontend.models.text.finder import TokenFinder
from openai_frontend.models.text.prompt import well_formed

_BARRED = re.compile("<[|｜].*>|<.*[|｜]>")
_CONTROL_LIKE = re.compile(rf"{_BARRED.pattern}|[<\[].*(think|tool_).*[>\]]", re.IGNORECASE)
_THINKING = re.compile("think|thought|reason|channel", re.IGNORECASE)


def new_seal() -> str:
    """Its first digit occurs nowhere else in it, so the digits around it cannot shift where it is found."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(30))


class ControlTokenEscaper:
    def __init__(self, tokenizer: Tokenizer, source: str, markers: Iterable[str], plain_chat: str) -> None:
        """`plain_chat` is a rendered conversation without tools: its control tokens frame the turns."""
        marker_text = "\n".join(markers)
        special = {text for text, number in tokenizer.added_tokens.items() if number in tokenizer.special_ids}
        # Other added tokens can be ordinary text: runs of spaces, words, HTML tags.
        controls = {token for token in special if token.strip()} | {
            token
            for token in tokenizer.added_tokens
            if re.search(r"[^\w\s]", token)
            and len(token) > 2
            and (token in source or token in marker_text or _CONTROL_LIKE.fullmatch(token))
        }
        framing = {
            token
            for token in controls
            if (token in plain_chat and not _THINKING.search(token))
            or ((token in special or _BARRED.fullmatch(token)) and token not in marker_text)
            or tokenizer.added_tokens[token] == tokenizer.eos_token_id
        }
        self._controls = TokenFinder(controls)
        self._framing = frozenset(framing)
        self._heads = frozenset(token[:end] for token in framing for end in range(1, len(token)))
        self._longest_head = max(map(len, self._heads), default=0)
        self._seal = new_seal()

    def text(self, text: str) -> str:
        """For text from outside, in which no control token counts."""
        if not self._controls.may_occur(text):
            return text
        return self._sealed(text, [start for start, _ in self._controls.scan(text)])

    def own_text(self, text: str) -> str:
        """For the system's and the assistant's text, which may hold calls and reasoning, but no turn."""
        if not self._controls.may_occur(text):
            return text
        starts = set()
        for start, token in self._controls.scan(text):
            if token in self._framing:
                starts.add(start)
            else:
                # Templates cut reasoning out and join what is left, which could complete a token begun here.
                before = range(max(start - self._longest_head, 0), start)
                starts.update(at for at in before if text[at:start] in self._heads)
        return self._sealed(text, sorted(starts))

    def data(self, value: Any) -> Any:
        """`text`, for every string and key in a JSON value."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, (dict, Mapping)):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.data(item) for item in value]
        return value

    def prompt(self, rendered: str) -> RenderedPrompt:
        parts = rendered.split(self._seal)
        quoted = tuple(end - 1 for end in accumulate(map(len, parts[:-1])))
        return RenderedPrompt(well_formed("".join(parts)), quoted)

    def _sealed(self, text: str, starts: list[int]) -> str:
        if not starts:
            return text
        cuts = [start + 1 for start in starts]
        return self._seal.join([text[start:end] for start, end in pairwise([0, *cuts, len(text)])])
