"""What tokenizer_config.json may change about tokenizer.json, and what is refused."""

import json

import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

from engine.errors import StartupError
from openai_frontend.models.text import Tokenizer, tekken
from openai_frontend.models.text.ranks import byte_level_splitter
from tests.openai_frontend.models import layouts
from tests.openai_frontend.models.layouts import BOS, EOS, HARD_TEXT, write_files
from tests.support import vocabularies
from tests.support.models import EMBEDDER, model_folder


def load(folder, **config):
    path = folder / "tokenizer_config.json"
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({**before, **config}))
    return Tokenizer.load(str(folder), trust_remote_code=False, cache_bytes=0)


def pieces(tokenizer, text):
    return tokenizer.hf.convert_ids_to_tokens(tokenizer.encode(text, True))


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize("in_config", [True, False])
def test_the_config_says_whether_bert_lowercases(tmp_path, in_file, in_config):
    pipeline = tokenizers.Tokenizer.from_file(f"{model_folder(EMBEDDER, False)}/tokenizer.json")
    pipeline.normalizer.lowercase = in_file
    pipeline.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load(tmp_path, tokenizer_class="BertTokenizer", do_lower_case=in_config)
    assert pieces(tokenizer, "Hello") == ["[CLS]", "hello" if in_config else "[UNK]", "[SEP]"]
    assert tokenizer.hf("a", "b")["token_type_ids"] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("config", "before", "after"),
    [
        ({"add_bos_token": False}, [], []),
        ({"add_bos_token": True, "add_eos_token": True}, ["<s>"], ["</s>"]),
        ({"add_eos_token": True}, ["<s>"], ["</s>"]),
        ({}, ["<s>"], []),
        ({"add_bos_token": False, "tokenizer_class": "PreTrainedTokenizerFast"}, ["<s>"], []),
    ],
)
def test_the_config_of_llamas_class_says_what_is_added(tmp_path, config, before, after):
    vocabularies.llama(tmp_path, legacy=False)
    tokenizer = load(tmp_path, **{"tokenizer_class": "LlamaTokenizerFast", **config})
    assert pieces(tokenizer, "a") == [*before, "▁a", *after]


@pytest.mark.parametrize("legacy", [True, False])
def test_the_config_can_take_away_sentencepieces_first_space(tmp_path, legacy):
    vocabularies.llama(tmp_path, legacy=legacy)
    tokenizer = load(tmp_path, tokenizer_class="LlamaTokenizerFast", add_prefix_space=False)
    assert pieces(tokenizer, "a a") == ["<s>", "a", "▁a"]
    assert tokenizer.decode(tokenizer.encode(" a", False)) == " a"


def test_a_legacy_sentencepiece_file_keeps_its_space_after_a_token(tmp_path):
    vocabularies.llama(tmp_path, legacy=True)
    assert pieces(load(tmp_path, tokenizer_class="LlamaTokenizerFast"), "</s>a") == ["<s>", "</s>", "▁a"]


def test_a_class_that_refuses_one_of_the_hard_texts_gives_way_to_the_file(tmp_path):
    vocabularies.llama(tmp_path, legacy=True)
    truth = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    truth.add_special_tokens(["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>", "<FILL_ME>"])
    truth.save(str(tmp_path / "tokenizer.json"))
    truth.no_truncation()
    truth.no_padding()
    tokenizer = load(tmp_path, tokenizer_class="CodeLlamaTokenizer")
    for text in (HARD_TEXT, "a<FILL_ME>b<FILL_ME>"):
        assert tokenizer.encode(text, True) == truth.encode(text).ids


def test_the_config_can_add_a_first_space_and_tokens(tmp_path):
    vocabularies.byte_level(tmp_path, ["<|endoftext|>"])
    added = {601: {"content": "<|new|>", "special": True}}
    tokenizer = load(
        tmp_path, tokenizer_class="GPT2Tokenizer", add_prefix_space=True, added_tokens_decoder=added
    )
    assert pieces(tokenizer, "a<|new|>") == ["Ġa", "<|new|>"]
    assert tokenizer.added_tokens["<|new|>"] == 601


def test_a_class_that_gives_way_to_the_file_still_names_its_eos(tmp_path):
    truth = layouts.pipeline(["<|endoftext|>"])
    write_files(tmp_path, {"tokenizer.json": truth.to_str()})
    tokenizer = load(tmp_path, tokenizer_class="GPT2Tokenizer")
    assert tokenizer.encode(HARD_TEXT, True) == truth.encode(HARD_TEXT).ids
    assert tokenizer.eos_token_id == truth.token_to_id("<|endoftext|>")


@pytest.mark.parametrize("sign", ["tekken.json", "flag"])
def test_mistrals_wrongly_converted_pattern_is_mended(tmp_path, sign):
    truth = layouts.pipeline(["[INST]"])
    write_files(tmp_path, {"tokenizer.json": truth.to_str()})
    if sign == "tekken.json":
        write_files(tmp_path, {"tekken.json": {"config": {"pattern": tekken.USUAL_PATTERN}}})
    tokenizer = load(tmp_path, tokenizer_class="PreTrainedTokenizerFast", fix_mistral_regex=sign == "flag")
    wrong = truth.encode(HARD_TEXT).ids
    truth.pre_tokenizer = byte_level_splitter(tekken.USUAL_PATTERN)
    assert tokenizer.encode(HARD_TEXT, False) == truth.encode(HARD_TEXT).ids != wrong


def test_a_file_that_was_saved_with_the_wrong_pipeline_is_refused(tmp_path):
    broken = layouts.pipeline([BOS, EOS])
    broken.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    broken.decoder = decoders.Metaspace()
    write_files(tmp_path, {"tokenizer.json": broken.to_str()})
    with pytest.raises(StartupError, match=r"lose every space.*--tokenizer"):
        load(tmp_path, tokenizer_class="PreTrainedTokenizerFast")
