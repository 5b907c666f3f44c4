"""Finds the spellings of a set of tokens in text, however many tokens there are."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

_WINDOW = 1 << 15  # `re` holds the GIL, so one search covers no more characters than this
_MOST_INITIALS = 8  # Looking for more first characters than this, one by one, is no quicker than a scan.
_NEVER_MATCHES = "(?!)"


class TokenFinder:
    def __init__(self, tokens: Iterable[str]) -> None:
        spellings = sorted(set(tokens) - {""})
        self._pattern = re.compile(_trie(spellings) if spellings else _NEVER_MATCHES)
        self._longest = max(map(len, spellings), default=0)
        self._initials = {spelling[0] for spelling in spellings}

    def may_occur(self, text: str) -> bool:
        """False only if no token occurs. Far quicker than a scan on text that has no markup."""
        if len(self._initials) > _MOST_INITIALS:
            return True
        return any(map(text.__contains__, self._initials))

    def scan(self, text: str, stride: int = 1) -> Iterator[tuple[int, str]]:
        """Offsets at least `stride` apart, each with the longest token there. Tokens may overlap."""
        position = 0
        while position < len(text):
            window_end = position + _WINDOW
            match = self._pattern.search(text, position, window_end + self._longest)
            if match is None or match.start() >= window_end:
                position = window_end
                continue
            start = match.start()
            yield start, match[0]
            position = start + stride


def _trie(spellings: list[str]) -> str:
    """A pattern for these sorted strings that prefers the longest and tests each character once."""
    prefix = _common_prefix(spellings[0], spellings[-1])
    rests = [spelling.removeprefix(prefix) for spelling in spellings if spelling != prefix]
    if not rests:
        return re.escape(prefix)
    branches = [_trie(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0])]
    pattern = re.escape(prefix) + "(?:" + "|".join(branches) + ")"
    if spellings[0] == prefix:
        pattern += "?"  # The prefix is a token by itself.
    return pattern


def _common_prefix(first: str, second: str) -> str:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return first[:length]
