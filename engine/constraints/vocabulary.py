"""A model's tokens as llguidance should see them: each one as the bytes that it writes.

Left to itself, llguidance keeps added tokens apart from text, so a grammar would have to know which pieces
of its markers are tokens. Here, as in xgrammar, `<tool_call>` is matched by its token where it has one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.errors import RequestRejected
from engine.token_bytes import TokenBytes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# llguidance allows a token that starts with 0xFF only where a grammar names it, and ours never do.
_NEVER = b"\xff<unused>"
# Put before a text to take the space that SentencePiece adds. It merges with no other character.
_LEAD = "\x02"


class GuideVocabulary:
    """Has what llguidance's `TokenizerWrapper` reads. Its EOS token is an extra one, past the real ids."""

    bos_token_id = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        token_bytes = TokenBytes(tokenizer, size)
        if not token_bytes.is_table:
            raise RequestRejected("Constrained output needs a byte-level or SentencePiece tokenizer.")
        self._tokenizer = tokenizer
        self.eos_token_id = size
        self.tokens = [token or _NEVER for token in token_bytes.table()]
        self.tokens.append(b"\xff<end>")

        self.added: dict[int, str] = {}
        self.special: set[int] = set()  # the added tokens that decoding may leave out
        named = set(tokenizer.all_special_ids)
        for token_id, added in tokenizer.added_tokens_decoder.items():
            if token_id < size:
                self.added[token_id] = added.content
                if added.special or token_id in named:
                    self.special.add(token_id)
        self.byte_ids = {token[0]: i for i, token in enumerate(self.tokens) if len(token) == 1}
        self._lead_length = len(self._encode(_LEAD))

    def __call__(self, text: bytes | str) -> list[int]:
        """Tokenize text that the grammar forces, so that the model reads it as it was trained to."""
        data = text.encode() if isinstance(text, str) else text
        ids = self._encode(_LEAD + data.decode(errors="replace"))[self._lead_length :]
        written = b"".join(self.tokens[min(i, self.eos_token_id)] for i in ids)
        if written == data:
            return ids
        # The tokenizer's normalizer changed the text, so it is spelled byte by byte.
        return [self.byte_ids[byte] for byte in data if byte in self.byte_ids]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
