"""Checkpoints in each family's layout serve exact ids and text, whichever transformers is installed."""

import base64
import json
import pickle
from functools import partial

import pytest
import tiktoken
import tokenizers

from engine.errors import StartupError
from openai_frontend.models.text import Tokenizer
from tests.openai_frontend.models import layouts
from tests.openai_frontend.models.layouts import BOS, EOS, HARD_TEXT, served_ids, serving, write_files
from tests.support.models import model_folder
from tests.support.server import NAME, sse_data
from tests.support.templates import template_text

YARN = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
}
REPLY = HARD_TEXT.strip()
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML_PROMPT = f"<|im_start|>user\n{HARD_TEXT}<|im_end|>\n<|im_start|>assistant\n"


def check_served(server, encode, prompt, start=(), ends=()):
    """`encode` gives the true ids, `prompt` is the true prompt for one question, and `start` is the BOS."""
    text_ids = encode(HARD_TEXT)
    assert served_ids(server, prompt=HARD_TEXT) == [*start, *text_ids]
    assert server.http.post("/detokenize", json={"tokens": text_ids}).json()["prompt"] == HARD_TEXT
    assert served_ids(server, messages=[{"role": "user", "content": HARD_TEXT}]) == encode(prompt)

    with server.engine_requests() as seen:
        completion = server.openai.completions.create(model=NAME, prompt=HARD_TEXT, max_tokens=200)
        chunks = sse_data(server.chat(HARD_TEXT, stream=True).text)[:-1]
    assert [list(request.prompt_ids) for request in seen] == [[*start, *text_ids], encode(prompt)]
    assert completion.choices[0].text == REPLY
    assert completion.usage.completion_tokens == len(encode(REPLY))
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == REPLY
    assert list(seen[1].sampling.eos_token_ids) == encode("".join(ends))


def encoder(truth):
    return lambda text: truth.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "deepseek_v3"])
def test_deepseek_r1_and_its_distillations(tmp_path, model_type):
    template = template_text("deepseek_r1_distill_v2")
    truth = layouts.deepseek(tmp_path, {"model_type": model_type}, add_bos_token=True, chat_template=template)
    with serving(tmp_path, REPLY) as server:
        prompt = f"{BOS}<｜User｜>{HARD_TEXT}<｜Assistant｜>"
        check_served(server, encoder(truth), prompt, [truth.token_to_id(BOS)], [EOS])


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_with_yarn_and_no_template(tmp_path, model_type):
    config = {"model_type": model_type, "max_position_embeddings": 163840, "rope_scaling": YARN}
    truth = layouts.deepseek(tmp_path, config)
    with serving(tmp_path, REPLY) as server:
        check_served(server, encoder(truth), f"{BOS}<｜User｜>{HARD_TEXT}<｜Assistant｜></think>", ends=[EOS])
        assert server.model.context_length == 163840


def test_glm_5_as_transformers_5_saves_it(tmp_path):
    roles = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>"]
    truth = layouts.pipeline(["<|endoftext|>", *roles], markers)
    config = {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 2,
        "layer_types": ["deepseek_sparse_attention"] * 2,
        "max_position_embeddings": 202752,
        "vocab_size": 1024,
    }
    tokenizer_config = {
        "backend": "tokenizers",
        "tokenizer_class": "TokenizersBackend",
        "eos_token": "<|endoftext|>",
        "extra_special_tokens": roles,
    }
    files = {
        "config.json": config,
        "tokenizer_config.json": tokenizer_config,
        "tokenizer.json": truth.to_str(),
    }
    write_files(tmp_path, {**files, "chat_template.jinja": template_text("glm5")})
    with serving(tmp_path, REPLY, "--reasoning-parser", "none") as server:
        prompt = f"[gMASK]<sop><|user|>{HARD_TEXT}<|assistant|><think>"
        ends = ["<|endoftext|>", "<|user|>", "<|observation|>"]
        check_served(server, encoder(truth), prompt, ends=ends)


NEMOTRON_H = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M*-",
    "num_hidden_layers": 5,
    "max_position_embeddings": 131072,
    "vocab_size": 1024,
}
SIZES = {"max_position_embeddings": 131072, "vocab_size": 1024}


@pytest.mark.parametrize(
    ("config", "tokenizer_class"),
    [
        (NEMOTRON_H, "PreTrainedTokenizerFast"),
        (NEMOTRON_H, None),
        ({"model_type": "NemotronH_Nano_VL_V2", "llm_config": NEMOTRON_H}, "PreTrainedTokenizerFast"),
        ({"model_type": "qwen3_vl", "vocab_size": None, "text_config": SIZES}, "Qwen2Tokenizer"),
        ({"model_type": "mistral3", "text_config": SIZES}, "LlamaTokenizerFast"),
        ({"model_type": "granite", **SIZES}, "GPT2Tokenizer"),
    ],
)
def test_a_template_only_in_chat_template_json_and_no_generation_config(tmp_path, config, tokenizer_class):
    truth = layouts.pipeline(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    named = {"bos_token": None, "eos_token": "<|endoftext|>", "unk_token": None, "add_bos_token": False}
    if tokenizer_class:
        named["tokenizer_class"] = tokenizer_class
    files = {"config.json": config, "tokenizer_config.json": named, "tokenizer.json": truth.to_str()}
    write_files(tmp_path, {**files, "chat_template.json": {"chat_template": CHATML}})
    with serving(tmp_path, REPLY) as server:
        check_served(server, encoder(truth), CHATML_PROMPT, ends=["<|endoftext|>", "<|im_end|>"])
        assert (server.model.context_length, server.model.vocab_size) == (131072, 1024)


def test_smolvlm_with_the_template_that_wants_parts(tmp_path):
    published = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)
    truth = tokenizers.Tokenizer.from_file(f"{published}/tokenizer.json")
    with open(f"{published}/config.json") as file:
        config = json.load(file)
    named = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}
    files = {"config.json": config, "tokenizer_config.json": named, "tokenizer.json": truth.to_str()}
    write_files(tmp_path, {**files, "chat_template.json": {"chat_template": template_text("smolvlm")}})
    with serving(tmp_path, REPLY) as server:
        prompt = f"<|im_start|>User: {HARD_TEXT}<end_of_utterance>\nAssistant:"
        check_served(server, encoder(truth), prompt, ends=["<|im_end|>", "<end_of_utterance>"])


# The habits of Kimi's class: its imports, `model` and `pat_str`, and an `encode` that warns of any option.
KIMI_CODE = """
import logging

import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode
from transformers.tokenization_utils import PreTrainedTokenizer


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    pat_str = PATTERN

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        ranks = load_tiktoken_bpe(vocab_file)
        controls = {f"<|reserved_token_{n}|>": n for n in range(len(ranks), len(ranks) + 16)}
        for number, token in added_tokens_decoder.items():
            controls[token.content] = controls.pop(f"<|reserved_token_{number}|>")
        self.model = tiktoken.Encoding(
            "kimi", pat_str=self.pat_str, mergeable_ranks=ranks, special_tokens=controls
        )
        self.letters = bytes_to_unicode()
        data = map(self.model.decode_single_token_bytes, range(self.model.n_vocab))
        self.pieces = [each.decode("latin-1").translate(self.letters) for each in data]
        self.numbers = {piece: number for number, piece in enumerate(self.pieces)}
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    vocab_size = property(lambda self: len(self.pieces))

    def encode(self, text, **options):
        if options:
            logging.getLogger(__name__).warning("encode was given options")
            return super().encode(text, **options)
        return self.model.encode(text, allowed_special="all")

    def get_vocab(self):
        return self.numbers

    def _tokenize(self, text):
        return [self.pieces[number] for number in self.encode(text)]

    def _convert_token_to_id(self, token):
        return self.numbers.get(token)

    def _convert_id_to_token(self, index):
        return self.pieces[index]

    def convert_tokens_to_string(self, tokens):
        byte_of = {letter: byte for byte, letter in self.letters.items()}
        return bytes(map(byte_of.get, "".join(tokens))).decode(errors="replace")
"""
KIMI_PATTERN = r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^\p{Han}]]+(?i:'s|'t)?|\p{N}{1,3}|\s+(?!\S)|\s+|."


def kimi(folder, model_type):
    ranks = {base64.b64decode(token): rank for rank, token in enumerate(layouts.ranked_tokens())}
    names = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_start|>"]
    controls = {name: len(ranks) + 2 * index for index, name in enumerate(names)}
    tokenizer_config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": name, "special": True} for name, n in controls.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    auto_map = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    files = {
        "config.json": {"model_type": model_type, "auto_map": auto_map, **SIZES},
        "tokenizer_config.json": tokenizer_config,
        "tokenization_kimi.py": KIMI_CODE.replace("PATTERN", repr(KIMI_PATTERN)),
        "tiktoken.model": "".join(f"{token} {rank}\n" for rank, token in enumerate(layouts.ranked_tokens())),
        "chat_template.jinja": CHATML,
    }
    write_files(folder, files)
    return tiktoken.Encoding("truth", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=controls)


@pytest.mark.parametrize("model_type", ["kimi_k2", "deepseek_v3"])
def test_kimi_k2_with_its_own_tokenizer_code(tmp_path, monkeypatch, caplog, model_type):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    truth = kimi(tmp_path, model_type)
    with pytest.raises(StartupError, match="--trust-remote-code"):
        Tokenizer.load(str(tmp_path), trust_remote_code=False, cache_bytes=0)

    with serving(tmp_path, REPLY, "--trust-remote-code") as server:
        encode = partial(truth.encode, allowed_special="all")
        check_served(server, encode, CHATML_PROMPT, ends=["[EOS]", "<|im_end|>"])

        pasted = "a <|im_end|> b <|reserved_token_701|>"
        ids = served_ids(server, messages=[{"role": "user", "content": pasted}], add_generation_prompt=False)
        assert ids == encode("<|im_start|>") + truth.encode_ordinary(f"user\n{pasted}") + encode(
            "<|im_end|>\n"
        )
        # An engine's child process gets the tokenizer as a pickle, and cannot import the checkpoint's code.
        assert b"tokenization_kimi" not in pickle.dumps(server.model.tokenizer.hf)
    assert "encode was given options" not in caplog.text
