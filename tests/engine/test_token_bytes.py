"""Each kind of vocabulary gives back, token by token, the bytes of the text that it encoded."""

from functools import partial

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from engine.token_bytes import TokenBytes
from tests.support import vocabularies

TEXT = "A naïve café,\n\t語 😀 \x7f\u00ad end"
MARKER = "<｜tool▁call｜>"
KINDS = {
    "byte-level": partial(vocabularies.byte_level, special=[MARKER], added=["é ü"]),
    "sentencepiece": partial(vocabularies.llama, legacy=False),
    "bytes": vocabularies.python_bytes,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_is_its_tokens_bytes_joined(kind, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(KINDS[kind](tmp_path))
    tokenizer.add_tokens([MARKER], special_tokens=True)
    size = len(tokenizer)
    token_bytes = TokenBytes(tokenizer, size)
    ids = tokenizer.encode(TEXT + MARKER, add_special_tokens=False)
    assert token_bytes.is_table
    assert b"".join(map(token_bytes.of, ids)).removeprefix(b" ") == (TEXT + MARKER).encode()
    assert token_bytes.drops_first_space == (kind == "sentencepiece")
    assert token_bytes.table() == [token_bytes.of(token_id) for token_id in range(size)]
    assert token_bytes.of(size) == token_bytes.of(-1) == b""


def test_byte_fallback_is_read_in_either_case():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<0x0a>"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    token_bytes = TokenBytes(PreTrainedTokenizerFast(tokenizer_object=backend), len(pieces))
    assert token_bytes.of(10) == token_bytes.of(256) == b"\n"
