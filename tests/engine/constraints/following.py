"""Stand-ins for a model under a guide: one that tries to write a given text, and one that picks at random."""

import json
import re
from functools import cache

import numpy as np

from engine.constraints.guide import Guides
from engine.constraints.vocabulary import GuideVocabulary
from engine.protocol import Constraint
from tests.support.models import SMOL, hf_tokenizer


def schema(value):
    return Constraint("json_schema", json.dumps(value))


def structural(element):
    return Constraint("structural_tag", json.dumps({"type": "structural_tag", "format": element}))


class Writer:
    def __init__(self, tokenizer):
        size = len(tokenizer) + 7  # logits are often wider than the vocabulary
        self.tokenizer, self.eos = tokenizer, tokenizer.eos_token_id
        self.guides = Guides(tokenizer, size)
        self.tokens = GuideVocabulary(tokenizer, size).tokens[:size]
        self.ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self.split = re.compile(f"({'|'.join(map(re.escape, added))})").split  # as a model has learned to
        self.short = np.array([len(token) == 1 and token.isascii() for token in self.tokens])

    def _longest(self, data, allowed):
        found = (self.ids.get(data[:length]) for length in range(min(len(data), 48), 0, -1))
        return next((i for i in found if i is not None and i != self.eos and allowed[i]), None)

    def write(self, constraint, text):
        """The ids that spell the text, or None if the guide does not let it be written and ended."""
        guide, ids = self.guides.start(constraint, [self.eos]), []
        for data in map(str.encode, self.split(text)):
            while data:
                if (token := self._longest(data, guide.allowed())) is None:
                    return None
                guide.advance(token)
                ids.append(token)
                data = data[len(self.tokens[token]) :]
        return ids if guide.allowed()[self.eos] else None

    def accepts(self, constraint, text):
        return self.write(constraint, text) is not None

    def walk(self, constraint, seed, phrases=(), limit=3000):
        """Random allowed tokens up to the end. It often tries a phrase, which leads out of free text."""
        guide, rng = self.guides.start(constraint, [self.eos]), np.random.default_rng(seed)
        ids, phrase = [], b""
        for _ in range(limit):
            allowed = guide.allowed()
            if not phrase and phrases and rng.random() < 0.6:
                phrase = phrases[rng.integers(len(phrases))].encode()
            token = self._longest(phrase, allowed)
            phrase = b"" if token is None else phrase[len(self.tokens[token]) :]
            if token is None:
                short = allowed & self.short
                token = int(
                    rng.choice(np.flatnonzero(short if short.any() and rng.random() < 0.7 else allowed))
                )
                token = self.eos if allowed[self.eos] and rng.random() < 0.2 else token
            if token == self.eos:
                return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            guide.advance(token)
            ids.append(token)
        raise AssertionError(f"the walk did not end: {self.tokenizer.decode(ids)[:2000]!r}")


@cache
def writer(name=SMOL):
    return Writer(hf_tokenizer(name))
