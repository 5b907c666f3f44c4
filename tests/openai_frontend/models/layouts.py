"""Small folders laid out as real checkpoints are: their config keys, tokenizer class and pipeline."""

import base64
import json
from contextlib import contextmanager
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.server import NAME, serve
from tests.support.vocabularies import CORPUS

HARD_TEXT = "  Hello,  wörld!\n\n\tif x:\r\n    y = 1234567 # it's 你好，世界 😀 नमस्ते \n"
BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
DEEPSEEK_MARKERS = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"]
PATTERN = r"\p{N}{1,3}|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def write_files(folder, files):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@cache
def _trained():
    pipeline = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(PATTERN), "isolated"), to_bytes]
    )
    pipeline.decoder = decoders.ByteLevel()
    pipeline.post_processor = processors.ByteLevel(trim_offsets=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator(CORPUS + [HARD_TEXT] * 30, trainer)
    return pipeline.to_str()


def pipeline(special=(), added=()):
    """A byte-level tokenizer, which is the truth that a served one is compared with."""
    result = Tokenizer.from_str(_trained())
    result.add_special_tokens(list(special))
    result.add_tokens([AddedToken(token, normalized=False) for token in added])
    return result


def ranked_tokens():
    """The same vocabulary as tiktoken holds one: each token's bytes in base64, in the order of merging."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = pipeline().get_vocab()
    merged = [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get)[256:]]
    return [base64.b64encode(data).decode() for data in [*(bytes([byte]) for byte in range(256)), *merged]]


def deepseek(folder, config, add_bos_token=False, **tokenizer_config):
    """A byte-level tokenizer.json under the name of Llama's SentencePiece class, as DeepSeek publishes."""
    truth = pipeline([BOS, EOS], DEEPSEEK_MARKERS)
    tokenizer_config = {
        "tokenizer_class": "LlamaTokenizerFast",
        "add_bos_token": add_bos_token,
        "add_eos_token": False,
        "bos_token": {"__type": "AddedToken", "content": BOS, "normalized": True},
        "eos_token": {"__type": "AddedToken", "content": EOS, "normalized": True},
        "unk_token": None,
        "legacy": True,
        "sp_model_kwargs": {},
        **tokenizer_config,
    }
    config = {"max_position_embeddings": 8192, "vocab_size": 1024, **config}
    files = {
        "config.json": config,
        "tokenizer_config.json": tokenizer_config,
        "tokenizer.json": truth.to_str(),
    }
    write_files(folder, files)
    return truth


@contextmanager
def serving(folder, output, *arguments):
    """The folder on the replay engine, which answers every prompt with `output`."""
    script = folder / "script.jsonl"
    script.write_text(json.dumps({"output": output}))
    flags = ["--engine", "replay", "--served-model-name", NAME, "--replay-file", script]
    with serve(folder, *flags, *arguments) as server:
        yield server


def served_ids(server, **body):
    response = server.http.post("/tokenize", json=body)
    assert response.status_code == 200, response.text
    return response.json()["tokens"]
