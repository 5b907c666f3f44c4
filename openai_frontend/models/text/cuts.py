"""Finds the added tokens before which a prompt can be cut, with no change to its ids.

The tokenizers library splits text at added tokens before it does anything else. So a cut just before one
changes no id, unless the token absorbs the text before it, or another added token overlaps it.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from openai_frontend.models.text.backends import Backend
from openai_frontend.models.text.finder import TokenFinder
from openai_frontend.models.text.samples import samples

_MARKUP_STARTS = ("<", "[", "]")  # Turn markers start so. Other added tokens are not worth cutting at.


def cut_tokens(added_tokens: Sequence[Any], backend: Backend, normalizes: bool) -> list[str]:
    """Their spellings. There are none if cutting changes the ids of any sample text."""
    overlaps = _Overlaps(token.content for token in added_tokens)
    cuts = set()
    for token in added_tokens:
        depends_on_context = token.lstrip or token.single_word or (token.normalized and normalizes)
        if depends_on_context or not token.content.startswith(_MARKUP_STARTS):
            continue
        if not overlaps.are_possible(token.content):
            cuts.add(token.content)
    if not _keeps_sample_ids(backend, sorted(cuts)):
        return []
    return sorted(cuts)


class _Overlaps:
    """Tells whether some text can spell a token and another added token in overlapping places."""

    def __init__(self, spellings: Iterable[str]) -> None:
        unique = set(spellings)
        self._finder = TokenFinder(unique)
        self._prefixes = set()
        self._suffixes = set()
        for spelling in unique:
            for split in range(1, len(spelling)):
                self._prefixes.add(spelling[:split])
                self._suffixes.add(spelling[split:])
        self._inner_markup: set[str] = set()
        for suffix in self._suffixes:
            if suffix.startswith(_MARKUP_STARTS):
                self._inner_markup.update(suffix[:end] for end in range(1, len(suffix) + 1))

    def are_possible(self, token: str) -> bool:
        is_inside_another = token in self._prefixes or token in self._inner_markup
        contains_another = len(list(self._finder.scan(token))) > 1
        shares_an_end = any(
            token[:split] in self._suffixes or token[split:] in self._prefixes
            for split in range(1, len(token))
        )
        return is_inside_another or contains_another or shares_an_end


def _keeps_sample_ids(backend: Backend, cuts: list[str]) -> bool:
    finder = TokenFinder(cuts)
    for text in samples(cuts):
        offsets = [offset for offset, _ in finder.scan(text) if offset > 0]
        if not offsets:
            continue
        ids: list[int] = []
        for start, end in pairwise([0, *offsets, len(text)]):
            ids += backend.encode(text[start:end], False)
        if ids != list(backend.encode(text, False)):
            return False
    return True
