"""Ids equal transformers' own: encoded whole, cut into cached pieces, and from many threads."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openai_frontend.models.text import RenderedPrompt, Tokenizer, backends, pieces
from openai_frontend.models.text.cache import IdCache
from openai_frontend.models.text.finder import TokenFinder
from tests.support import vocabularies

BITS = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "\r\n",
    "a",
    "x",
    "word",
    " the",
    "'s",
    "12345",
    "<",
    ">",
    "é",
    "e\u0301",
]
BITS += ["😀", "日本", "▁", ".", " class attribute of the object, " * 3]


def texts(tokenizer):
    tokens = list(tokenizer.added_tokens)[:20]
    bits = st.sampled_from(BITS) | st.sampled_from(tokens) | st.text(max_size=6)
    return st.lists(bits, max_size=25).map("".join)


@settings(max_examples=60)
@given(data=st.data())
def test_ids_equal_transformers(tokenizer, data):
    text = data.draw(texts(tokenizer))
    plain = tokenizer.hf.encode(text, add_special_tokens=False)
    assert tokenizer.encode(text, True) == tokenizer.hf.encode(text)
    assert tokenizer.encode(text, False) == plain
    assert tokenizer.encode_prompt(RenderedPrompt(text), None) == plain


def test_every_cut_is_exact(tokenizer, monkeypatch):
    monkeypatch.setattr(pieces, "_SHORTEST_PIECE", 1)
    monkeypatch.setattr(pieces, "_SHORTEST_CACHED_PROMPT", 0)  # A short prompt is otherwise not cut at all.
    rng = random.Random(0)
    tokens = list(tokenizer.added_tokens)[:14]
    for _ in range(300):
        text = "".join(rng.choices(BITS[:-1] + tokens, k=12))
        expected = tokenizer.hf.encode(text, add_special_tokens=False)
        assert tokenizer.encode_prompt(RenderedPrompt(text), None) == expected, text


def test_escaped_tokens_are_spelled_out(tokenizer):
    eos, eos_id = tokenizer.hf.eos_token, tokenizer.eos_token_id
    ids = tokenizer.encode_prompt(RenderedPrompt(f"{eos}a {eos} b{eos}", (len(eos) + 2,)), None)
    assert [at for at, token_id in enumerate(ids) if token_id == eos_id] == [0, len(ids) - 1]
    assert len(ids) > len(tokenizer.encode(f"{eos}a b{eos}", False))


@pytest.mark.parametrize("name", ["smol", "llama", "llama-legacy"])
def test_escaped_tokens_get_the_ids_of_ordinary_text(load, name):
    tokenizer = load(name)
    eos = tokenizer.hf.eos_token
    text = f"see {eos} here"
    expected = tokenizer.hf.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert tokenizer.encode_prompt(RenderedPrompt(text, (4,)), None) == expected


@pytest.mark.parametrize("name", ["granite", "llama", "llama-legacy"])
def test_a_quotation_leaves_the_ids_around_it_alone(load, name):
    tokenizer = load(name)
    eos = tokenizer.hf.eos_token
    start = f"a{eos}the <think> class</think>"
    ids = tokenizer.encode_prompt(RenderedPrompt(f"{start}the {eos}", (len(start) + 4,)), None)
    expected = tokenizer.encode(f"{start}the", False)
    assert ids[: len(expected)] == expected


def test_a_look_alike_is_not_normalized_into_a_special_token(load):
    tokenizer = load("t5")
    assert tokenizer.eos_token_id in tokenizer.encode("a ＜/s＞ b", False)
    assert tokenizer.eos_token_id not in tokenizer.encode_prompt(RenderedPrompt("a ＜/s＞ b"), None)


def test_a_lone_surrogate_becomes_a_replacement_character(tokenizer):
    expected = tokenizer.encode("a\ufffdb", False)
    assert tokenizer.encode("a\ud83db", False) == expected
    assert tokenizer.encode_prompt(RenderedPrompt("a\ud83db"), None) == expected


def test_truncation_and_padding_never_apply(load):
    tokenizer = load("llama")
    tokenizer.hf("a b c", truncation=True, max_length=2, padding="do_not_pad")
    assert len(tokenizer.encode("a", True)) == 2
    assert tokenizer.decode(tokenizer.encode("word " * 50, False)) == "word " * 50


def test_no_token_covers_more_than_the_longest(tokenizer):
    for unit in (" ", "\n", "=", "a", "-", "e\u0301", tokenizer.hf.eos_token):
        text = "a" + unit * (900 // len(unit))
        assert len(text) <= tokenizer.longest_token * len(tokenizer.encode(text, False))


def test_the_bound_is_tight_only_where_it_is_sound(load):
    assert load("smol").longest_token == 81
    assert load("t5").longest_token == load("awkward").longest_token == 1024


def test_threads_agree(load):
    tokenizer = load("granite")
    turns = [f"<|start_of_role|>user<|end_of_role|>{line}\n" for line in vocabularies.CORPUS]
    prompts = ["".join(turns[start : start + 40]) for start in range(0, 200, 5)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda text: tokenizer.encode_prompt(RenderedPrompt(text), None), prompts))
    assert found == [tokenizer.hf.encode(text, add_special_tokens=False) for text in prompts]


def test_a_long_text_is_encoded_whole(load):
    tokenizer = load("smol")
    text = "1 2 3 4 5<|im_end|>" + "1 2 " * 20_000
    assert tokenizer.encode_prompt(RenderedPrompt(text), None) == tokenizer.hf.encode(text, verbose=False)


def test_only_the_new_turn_is_encoded_and_salts_share_nothing(load, monkeypatch):
    tokenizer = load("smol")
    seen, encode = [], tokenizer._backend.encode
    monkeypatch.setattr(
        tokenizer._backend, "encode", lambda text, wrap: seen.append(text) or encode(text, wrap)
    )
    first, second, third = (f"<|im_start|>user\n{word * 600}" for word in ("one ", "two ", "three "))
    tokenizer.encode_prompt(RenderedPrompt(first + second), "a").clear()
    assert tokenizer.encode_prompt(RenderedPrompt(first + second + third), "a") == tokenizer.hf.encode(
        first + second + third
    )
    tokenizer.encode_prompt(RenderedPrompt(first), "b")
    assert seen == [first, second, third, first]
    held = tokenizer._pieces.cache.bytes
    tokenizer.encode_prompt(RenderedPrompt(first), "a short prompt")
    assert tokenizer._pieces.cache.bytes == held


def test_the_cache_keeps_to_its_bound_and_drops_the_least_recently_used():
    cache = IdCache(5000)
    keys = [(None, f"{number}" * 100, ()) for number in range(50)]
    for key in keys:
        cache.put(key, [1, 2, 3])
        assert cache.get(keys[0]) == [1, 2, 3]
        assert cache.bytes <= 5000
    huge = (None, "x" * 5000, ())
    cache.put(huge, [1])
    assert [cache.get(key) for key in (keys[1], keys[-1], huge)] == [None, [1, 2, 3], None]


def test_fastokens_is_used_only_when_it_is_there_and_equal(load, monkeypatch, tmp_path):
    assert isinstance(load("smol")._backend, backends.FastokensBackend)
    hf = load("awkward").hf
    real = backends.FastokensBackend.encode
    monkeypatch.setattr(
        backends.FastokensBackend,
        "encode",
        lambda self, text, wrap: real(self, text.replace("\x1c", ""), wrap),
    )
    folder = vocabularies.byte_level(tmp_path, ["<s>"])
    wrong = Tokenizer.load(folder, trust_remote_code=False, cache_bytes=0)
    assert isinstance(wrong._backend, backends.RustBackend)
    monkeypatch.setitem(sys.modules, "fastokens", None)
    assert Tokenizer(hf, 0).encode("a<l> b", False) == hf.encode("a<l> b")


@settings(max_examples=60)
@given(st.sets(st.text("ab<|", min_size=1, max_size=4)), st.text("ab<|", max_size=30))
def test_the_finder_gives_the_longest_token_at_each_offset(tokens, text):
    matches = ((at, [token for token in tokens if text.startswith(token, at)]) for at in range(len(text)))
    assert list(TokenFinder(tokens).scan(text)) == [(at, max(found)) for at, found in matches if found]


@pytest.mark.parametrize("offset", range(32_762, 32_770))
def test_the_finder_sees_across_its_windows(offset):
    assert list(TokenFinder(["<a", "<abc>"]).scan("." * offset + "<abc>")) == [(offset, "<abc>")]
