"""Finds the spellings of a set of tokens in text, however many tokens there are."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile

_WINDOW = 1 << 15  # `re` holds the GIL, so one search covers no more characters than this


class TokenFinder:
    def __init__(self, tokens: Iterable[str]) -> None:
        spellings = sorted(set(tokens) - {""})
        self._pattern = re.compile(_trie(spellings) if spellings else "(?!)")
        self._longest = max(map(len, spellings), default=0)
        self._initials = {spelling[0] for spelling in spellings}

    def may_occur(self, text: str) -> bool:
        """False only if no token occurs. Far quicker than a scan on text that has no markup."""
        if len(self._initials) > 8:
            return True
        return any(map(text.__contains__, self._initials))

    def scan(self, text: str, stride: int = 1) -> Iterator[tuple[int, str]]:
        """Offsets at least `stride` apart, each with the longest token there. Tokens may overlap."""
        search, position = self._pattern.search, 0
        while position < len(text):
            limit = position + _WINDOW
            match = search(text, position, limit + self._longest)
            if match and (start := match.start()) < limit:
                yield start, match[0]
                position = start + stride
            else:
                position = limit


def _trie(spellings: list[str]) -> str:
    """A pattern for these sorted strings that prefers the longest and tests each character once."""
    ends = zip(spellings[0], spellings[-1], strict=False)
    shared = "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], ends))
    rests = [spelling[len(shared) :] for spelling in spellings if spelling != shared]
    if not rests:
        return re.escape(shared)
    branches = "|".join(_trie(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' * (len(rests) < len(spellings))}"
