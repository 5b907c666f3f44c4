"""Encodes a prompt piece by piece, so that earlier turns come from the cache and quoted markers stay text.

The tokenizers library cuts text at added tokens before it does anything else. So a cut just before such a
token changes no id, unless the token can reach back over the cut or be hidden by another.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from openai_frontend.models.text.backends import Encoder, TransformersEncoder
from openai_frontend.models.text.cache import IdCache
from openai_frontend.models.text.finder import TokenFinder
from openai_frontend.models.text.prompt import RenderedPrompt, well_formed
from openai_frontend.models.text.samples import samples

_SHORTEST_PIECE = 64  # characters; a smaller piece costs more to look up than it saves
_SHORTEST_KEPT = 4096  # characters; shorter prompts are quick to encode, and would only crowd out long ones
_SLICE = 1 << 16  # ids made into Python objects between two chances for another thread to run


class PieceEncoder:
    def __init__(self, hf: Any, encoder: Encoder, special_ids: frozenset[int], cache_bytes: int) -> None:
        added = hf.added_tokens_decoder
        self._encoder = encoder
        self._added = {token.content: (token_id, token) for token_id, token in added.items()}
        self._added_finder = TokenFinder(self._added)
        self._spellings = {token_id: token.content for token_id, token in added.items()}
        self._special_ids = special_ids - {hf.unk_token_id} | {hf.eos_token_id}
        in_python = isinstance(encoder, TransformersEncoder)
        self._normalizes = in_python or hf.backend_tokenizer.normalizer is not None
        cuts = [] if in_python else _safe_cuts(added, self._normalizes)
        self._cut_finder = TokenFinder(cuts if _cuts_are_exact(encoder, cuts) else ())
        self.cache = IdCache(cache_bytes)

    def encode(self, prompt: RenderedPrompt, salt: str | None) -> list[int]:
        text, quoted = prompt.text, prompt.quoted
        if len(text) < _SHORTEST_KEPT and not quoted:
            return list(self._encode_piece(well_formed(text), ()))
        skipped = set(quoted)
        cuts = [at for at, _ in self._cut_finder.scan(text, _SHORTEST_PIECE) if at and at not in skipped]
        ids: list[int] = []
        for start, end in pairwise([0, *cuts, len(text)]):
            inside = quoted and quoted[bisect_left(quoted, start) : bisect_left(quoted, end)]
            key = (salt, text[start:end], inside and tuple(at - start for at in inside))
            piece = self.cache.get(key)
            if piece is None:
                piece = self._encode_piece(well_formed(key[1]), key[2])
                if len(text) >= _SHORTEST_KEPT:
                    self.cache.put(key, piece)
            extend(ids, piece)
        return ids

    def _encode_piece(self, text: str, quoted: tuple[int, ...]) -> Sequence[int]:
        if not quoted:
            ids = self._encoder.encode(text, False)
            if not (self._normalizes and self._has_unwritten_special(text, ids)):
                return ids if isinstance(ids, array) else array("I", ids)
        return array("I", self._encode_quoting(text, set(quoted)))

    def _has_unwritten_special(self, text: str, ids: Sequence[int]) -> bool:
        """Whether normalizing made a special token out of a look-alike, such as its full-width form."""
        found = Counter(token_id for token_id in ids if token_id in self._special_ids)
        return bool(found - Counter(self._added[token][0] for _, token in self._added_finder.scan(text)))

    def _encode_quoting(self, text: str, quoted: set[int]) -> Iterator[int]:
        """Do the library's cutting at added tokens ourselves, passing over the quoted ones."""
        banned = set(self._special_ids)
        end, strip_next = 0, False
        for start, spelling in self._added_finder.scan(text):
            token_id, token = self._added[spelling]
            if start in quoted:
                banned.add(token_id)
            elif start >= end:
                between = text[end:start].lstrip() if strip_next else text[end:start]
                yield from self._plain(between.rstrip() if token.lstrip else between, end == 0, banned)
                yield token_id
                end, strip_next = start + len(spelling), token.rstrip
        yield from self._plain(text[end:].lstrip() if strip_next else text[end:], end == 0, banned)

    def _plain(self, text: str, at_start: bool, banned: set[int]) -> Iterator[int]:
        spelled: dict[int, list[int]] = {}
        for token_id in self._encoder.encode_plain(text, at_start) if text else ():
            if token_id not in banned:
                yield token_id
                continue
            # A Unigram vocabulary holds its special tokens as ordinary words too.
            if token_id not in spelled:
                letters = (self._encoder.encode_plain(letter, False) for letter in self._spellings[token_id])
                spelled[token_id] = [each for ids in letters for each in ids if each not in banned]
            yield from spelled[token_id]


def extend(ids: list[int], more: Sequence[int]) -> list[int]:
    """Add to a list without holding the GIL for long."""
    if len(more) <= _SLICE:
        ids += more
    else:
        for start in range(0, len(more), _SLICE):
            ids += more[start : start + _SLICE]
    return ids


def _safe_cuts(added: Mapping[int, Any], normalizes: bool) -> list[str]:
    """The added tokens that match wherever they are spelled, and take nothing from the text before them."""
    cuts = {
        token.content
        for token in added.values()
        if token.content.startswith(("<", "[", "]"))
        and not (token.lstrip or token.single_word or (token.normalized and normalizes))
    }
    spellings = {token.content for token in added.values()}
    tails = {spelling[at:] for spelling in spellings for at in range(1, len(spelling))}
    heads = {spelling[:at] for spelling in spellings for at in range(1, len(spelling))}
    finder = TokenFinder(spellings)
    inner = {tail[:at] for tail in tails if tail[0] in "<[]" for at in range(1, len(tail) + 1)}

    def is_alone(cut: str) -> bool:
        return (
            cut not in heads
            and cut not in inner
            and not any(cut[:at] in tails or cut[at:] in heads for at in range(1, len(cut)))
            and len(list(finder.scan(cut))) == 1
        )

    return sorted(filter(is_alone, cuts))


def _cuts_are_exact(encoder: Encoder, cuts: list[str]) -> bool:
    finder = TokenFinder(cuts)
    for text in samples(cuts):
        if offsets := [at for at, _ in finder.scan(text) if at]:
            pieces = (text[start:end] for start, end in pairwise([0, *offsets, len(text)]))
            ids = [token_id for piece in pieces for token_id in encoder.encode(piece, False)]
            if ids != list(encoder.encode(text, False)):
                return False
    return True
