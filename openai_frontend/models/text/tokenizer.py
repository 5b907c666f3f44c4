"""A model's tokenizer: the same ids and text as transformers gives, by quicker roads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from openai_frontend.models.text.backends import choose_encoder
from openai_frontend.models.text.detokenizer import Detokenizer, TableDetokenizer, WindowDetokenizer
from openai_frontend.models.text.loading import load_pretrained, unusable
from openai_frontend.models.text.pieces import PieceEncoder, extend
from openai_frontend.models.text.prompt import RenderedPrompt, well_formed
from openai_frontend.models.text.token_length import longest_token
from openai_frontend.models.text.token_table import TokenTable


class Tokenizer:
    """Safe to share between threads. Encoding a long text releases the GIL."""

    def __init__(self, hf: Any, cache_bytes: int) -> None:
        added = hf.added_tokens_decoder
        spellings = hf.get_vocab()
        self.hf = hf
        self.size: int = max(len(hf), max(spellings.values()) + 1)
        self.eos_token_id: int | None = hf.eos_token_id
        self.added_tokens: Mapping[str, int] = {token.content: number for number, token in added.items()}
        self.special_ids: frozenset[int] = frozenset(
            {number for number, token in added.items() if token.special} | set(hf.all_special_ids)
        )
        self.longest_token = longest_token(hf, max(map(len, spellings)))
        self._encoder = choose_encoder(hf, list(self.added_tokens))
        self._pieces = PieceEncoder(hf, self._encoder, self.special_ids, cache_bytes)
        self._table = TokenTable(hf, self.size)

    @classmethod
    def load(cls, folder: str, *, trust_remote_code: bool, cache_bytes: int) -> Tokenizer:
        hf = load_pretrained(folder, trust_remote_code)
        try:
            return cls(hf, cache_bytes)
        except Exception as error:  # A tokenizer with code of its own may lack any part of the interface.
            raise unusable(folder, error) from error

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Raw text, in which a special token's spelling is that token."""
        return extend([], self._encoder.encode(well_formed(text), add_special_tokens))

    def encode_prompt(self, prompt: RenderedPrompt, salt: str | None) -> list[int]:
        """A rendered chat. Nothing is added: the template has written any BOS. Salts share no cached ids."""
        return self._pieces.encode(prompt, salt)

    def decode(self, ids: Sequence[int]) -> str:
        """With special tokens kept, and no tidying of spaces."""
        detokenizer = self.detokenizer()
        return detokenizer.feed(list(ids)) + detokenizer.flush()

    def without_start(self, text: str) -> str:
        """Less the token that the tokenizer puts in front, which a chat template writes too."""
        return text.removeprefix(self.decode(self.encode("", True)[:1]))

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text: nothing, if it only pads the model's vocabulary."""
        return self._table.token_bytes(token_id)

    def detokenizer(
        self, context_ids: Sequence[int] = (), hidden: frozenset[int] = frozenset()
    ) -> Detokenizer:
        """For the output that continues `context_ids`. The `hidden` ids give no text."""
        kind = TableDetokenizer if self._table.is_table else WindowDetokenizer
        return kind(self._table, context_ids, hidden)
