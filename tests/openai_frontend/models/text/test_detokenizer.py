"""Streamed text equals the tokenizer's own decoding, however the ids arrive."""

import random

import pytest

from openai_frontend.models.text import Tokenizer
from tests.support.models import EMBEDDER, model_folder

BITS = [
    "a",
    " word",
    "s",
    " ",
    "\n",
    " Hello",
    ",",
    " don't",
    " .",
    "é",
    " 😀",
    "日本語",
    "𓀀",
    "12",
    "👩\u200d👧",
]
LOSSLESS = ["smol", "granite", "llama", "llama-legacy", "python-bytes"]


def streamed(detokenizer, ids, rng):
    parts, at = [], 0
    while at < len(ids):
        step = rng.choice([0, 1, 1, 1, 2, 5])
        parts.append(detokenizer.feed(ids[at : at + step]))
        at += step
    return [*parts, detokenizer.flush()]


def reference(tokenizer, ids):
    if not tokenizer.hf.is_fast and hasattr(tokenizer.hf, "sp_model"):
        return tokenizer.hf.sp_model.decode(ids)
    return tokenizer.hf.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def test_text_equals_transformers(tokenizer):
    rng = random.Random(0)
    # Python tokenizers put spaces of their own around special tokens, and trim the ends.
    bits = BITS + [tokenizer.hf.eos_token] * tokenizer.hf.is_fast
    for _ in range(150):
        ids = tokenizer.encode("a" + "".join(rng.choices(bits, k=8)) + "a", False)
        parts = streamed(tokenizer.detokenizer(), ids, rng)
        assert "".join(parts) == tokenizer.decode(ids) == reference(tokenizer, ids)
        assert "\ufffd" not in "".join(parts)


def test_output_continues_its_context_at_any_token(tokenizer):
    ids = tokenizer.encode("Hello wonderful 😀 world of 日本語 words", False)
    for cut in range(len(ids) + 1):
        before = tokenizer.detokenizer().feed(ids[:cut])
        after = streamed(tokenizer.detokenizer(ids[:cut]), ids[cut:], random.Random(cut))
        assert before + "".join(after) == reference(tokenizer, ids)


def test_any_ids_give_the_same_text_in_any_grouping(tokenizer):
    rng = random.Random(1)
    for _ in range(100):
        ids = [rng.randrange(rng.choice([300, tokenizer.size + 20])) for _ in range(12)]
        text = "".join(streamed(tokenizer.detokenizer(), ids, rng))
        assert text == tokenizer.decode(ids) == text.encode().decode()


def test_broken_bytes_decode_as_transformers_has_them(load):
    tokenizer, rng = load("smol"), random.Random(2)
    for _ in range(300):
        ids = [rng.randrange(260) for _ in range(8)]
        assert tokenizer.decode(ids) == reference(tokenizer, ids)


def test_hidden_ids_give_no_text(tokenizer):
    ids, eos = tokenizer.encode("the class", False), tokenizer.eos_token_id
    assert tokenizer.hf.eos_token in tokenizer.decode([*ids, eos])
    detokenizer = tokenizer.detokenizer(hidden=frozenset({eos}))
    assert "".join(detokenizer.feed([each]) for each in [eos, *ids, eos]) == "the class"


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_character_is_held_until_it_is_whole(load, name):
    tokenizer = load(name)
    ids = tokenizer.encode("a𓀀", False)
    detokenizer = tokenizer.detokenizer()
    parts = [detokenizer.feed([each]) for each in ids]
    assert parts == ["a", *[""] * (len(ids) - 2), "𓀀"]
    assert (detokenizer.feed(ids[1:-1]), detokenizer.flush(), detokenizer.flush()) == ("", "\ufffd", "")


@pytest.mark.parametrize("name", [*LOSSLESS, "python-sentencepiece"])
def test_token_bytes_are_raw(load, name):
    tokenizer = load(name)
    data = b"".join(map(tokenizer.token_bytes, tokenizer.encode("a 𓀀 é word", False)))
    assert data.removeprefix(b" ") == "a 𓀀 é word".encode()


def test_ids_beyond_the_tokenizer_are_empty(tokenizer):
    assert [tokenizer.token_bytes(each) for each in (-1, tokenizer.size, 2**40)] == [b""] * 3
    assert tokenizer.decode([tokenizer.size]) == ""


def test_wordpiece_text_equals_transformers():
    tokenizer = Tokenizer.load(model_folder(EMBEDDER, weights=False), trust_remote_code=False, cache_bytes=0)
    ids = tokenizer.encode("Unbelievably, we don't stop. 日本 [MASK]!", True)
    assert tokenizer.decode(ids) == reference(tokenizer, ids)
