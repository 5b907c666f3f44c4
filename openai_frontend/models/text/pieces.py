"""Encodes a prompt piece by piece, so that earlier turns come from the cache and escaped tokens stay text."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from openai_frontend.models.text.backends import Backend, TransformersBackend
from openai_frontend.models.text.cache import IdCache
from openai_frontend.models.text.cuts import cut_tokens
from openai_frontend.models.text.finder import TokenFinder
from openai_frontend.models.text.prompt import RenderedPrompt, well_formed

_SHORTEST_PIECE = 64  # characters; a smaller piece costs more to look up than it saves
_SHORTEST_CACHED_PROMPT = 4096  # characters; shorter ones are quick to encode, and would evict long ones
_SLICE = 1 << 16  # the ids copied into a list before another thread gets a chance to run


class PieceEncoder:
    def __init__(self, hf: Any, backend: Backend, special_ids: frozenset[int], cache_bytes: int) -> None:
        added = hf.added_tokens_decoder
        self._backend = backend
        self._added = {token.content: (token_id, token) for token_id, token in added.items()}
        self._added_finder = TokenFinder(self._added)
        self._spellings = {token_id: token.content for token_id, token in added.items()}
        # Plain text may give the unknown token, unless that is also the EOS.
        self._special_ids = (special_ids - {hf.unk_token_id}) | {hf.eos_token_id}
        self.cache = IdCache(cache_bytes)

        if isinstance(backend, TransformersBackend):
            # Its pipeline cannot be inspected, so assume the worst of it.
            self._normalizes = True
            self._cut_finder = TokenFinder(())
        else:
            self._normalizes = hf.backend_tokenizer.normalizer is not None
            self._cut_finder = TokenFinder(cut_tokens(list(added.values()), backend, self._normalizes))

    def encode(self, prompt: RenderedPrompt, salt: str | None) -> list[int]:
        is_worth_caching = len(prompt.text) >= _SHORTEST_CACHED_PROMPT
        if not is_worth_caching and not prompt.escaped:
            return list(self._encode_piece(well_formed(prompt.text), ()))

        ids: list[int] = []
        for text, escaped in self._pieces(prompt):
            key = (salt, text, escaped)
            piece_ids = self.cache.get(key)
            if piece_ids is None:
                piece_ids = self._encode_piece(well_formed(text), escaped)
                if is_worth_caching:
                    self.cache.put(key, piece_ids)
            extend(ids, piece_ids)
        return ids

    def _pieces(self, prompt: RenderedPrompt) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each piece's text, and the offsets in it of its escaped tokens."""
        text = prompt.text
        escaped = prompt.escaped
        no_cut = {0, *escaped}
        cuts = [offset for offset, _ in self._cut_finder.scan(text, _SHORTEST_PIECE) if offset not in no_cut]
        for start, end in pairwise([0, *cuts, len(text)]):
            offsets: tuple[int, ...] = ()
            if escaped:
                inside = escaped[bisect_left(escaped, start) : bisect_left(escaped, end)]
                offsets = tuple(offset - start for offset in inside)
            yield text[start:end], offsets

    def _encode_piece(self, text: str, escaped: tuple[int, ...]) -> Sequence[int]:
        if escaped:
            return array("I", self._encode_with_escapes(text, set(escaped)))
        ids = self._backend.encode(text, False)
        if self._normalizes and self._has_unspelled_special(text, ids):
            return array("I", self._encode_with_escapes(text, set()))
        if isinstance(ids, array):
            return ids
        return array("I", ids)

    def _has_unspelled_special(self, text: str, ids: Sequence[int]) -> bool:
        """Whether normalizing made a special token out of a look-alike, such as its full-width form."""
        encoded = Counter(token_id for token_id in ids if token_id in self._special_ids)
        spelled = Counter(self._added[spelling][0] for _, spelling in self._added_finder.scan(text))
        return bool(encoded - spelled)

    def _encode_with_escapes(self, text: str, escaped: set[int]) -> Iterator[int]:
        """Split the text at added tokens as the tokenizers library would, but not at the escaped ones."""
        banned = set(self._special_ids)  # ids that the plain text between tokens must not give
        position = 0  # the end of the last token
        strips_right = False  # whether that token absorbs the spaces after it
        for start, spelling in self._added_finder.scan(text):
            token_id, token = self._added[spelling]
            if start in escaped:
                banned.add(token_id)
                continue
            if start < position:
                continue  # It overlaps the last token.
            between = text[position:start]
            if strips_right:
                between = between.lstrip()
            if token.lstrip:
                between = between.rstrip()
            yield from self._encode_plain(between, position == 0, banned)
            yield token_id
            position = start + len(spelling)
            strips_right = token.rstrip

        rest = text[position:]
        if strips_right:
            rest = rest.lstrip()
        yield from self._encode_plain(rest, position == 0, banned)

    def _encode_plain(self, text: str, at_start: bool, banned: set[int]) -> Iterator[int]:
        if not text:
            return
        replacements: dict[int, list[int]] = {}
        for token_id in self._backend.encode_plain(text, at_start):
            if token_id not in banned:
                yield token_id
                continue
            # A Unigram vocabulary also holds its special tokens as ordinary words.
            if token_id not in replacements:
                replacements[token_id] = self._letter_by_letter(self._spellings[token_id], banned)
            yield from replacements[token_id]

    def _letter_by_letter(self, spelling: str, banned: set[int]) -> list[int]:
        ids: list[int] = []
        for letter in spelling:
            ids += self._backend.encode_plain(letter, False)
        return [token_id for token_id in ids if token_id not in banned]


def extend(ids: list[int], more: Sequence[int]) -> list[int]:
    """Add to a list without holding the GIL for long."""
    if len(more) <= _SLICE:
        ids += more
    else:
        for start in range(0, len(more), _SLICE):
            ids += more[start : start + _SLICE]
    return ids
