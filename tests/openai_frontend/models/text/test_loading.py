"""Loading is quiet, needs no torch, and fails in one line."""

import json
import subprocess
import sys

import pytest

from engine.errors import StartupError
from openai_frontend.models.text import Tokenizer
from tests.support import vocabularies

SCRIPT = """
import subprocess, sys
from openai_frontend.models.conversation import Conversation, Message
from openai_frontend.models.template import ChatTemplate
from openai_frontend.models.text import Tokenizer, hide_torch

print("transformers" in sys.modules)
hide_torch()
tokenizer = Tokenizer.load(sys.argv[1], trust_remote_code=False, cache_bytes=0)
source = "{% for message in messages %}{{ message.content }}{% endfor %}"
template = ChatTemplate(source, tokenizer)
prompt = template.render(Conversation([Message("user", "a " * 100)]))
print(tokenizer.decode(tokenizer.encode_prompt(prompt, None)) == "a " * 100)
print([name for name, module in sys.modules.items() if module and name.split(".")[0] == "torch"], flush=True)
subprocess.run([sys.executable, "-c", "import sys; print('torch' in sys.modules)"])
"""


def test_torch_stays_out_and_nothing_is_logged(tmp_path, request):
    folder = vocabularies.byte_level(tmp_path, ["<s>"], model_max_length=8)
    command = [sys.executable, "-c", SCRIPT, folder]
    done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert (done.stdout.split(), done.stderr) == (["False", "True", "[]", "False"], "")


REMOTE = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({}, "--tokenizer"),
        ({"config.json": '{"model_type": "gpt2"}'}, "--tokenizer"),
        ({"tokenizer.json": "{", "tokenizer_config.json": "{}"}, "--tokenizer"),
        ({"tokenizer_config.json": json.dumps(REMOTE), "own.py": "raise SystemExit"}, "--trust-remote-code"),
    ],
)
def test_a_folder_without_a_usable_tokenizer_is_one_line(tmp_path, files, advice):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=advice) as caught:
        Tokenizer.load(str(tmp_path), trust_remote_code=False, cache_bytes=0)
    assert "\n" not in str(caught.value)


def test_a_missing_folder_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(StartupError, match="not a folder"):
        Tokenizer.load(str(tmp_path / "none"), trust_remote_code=False, cache_bytes=0)


def test_mistral_commons_tokenizer_gives_way_to_the_one_with_a_template(tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    backend = type("MistralCommonBackend", (), {})
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: backend())
    folder = vocabularies.byte_level(tmp_path, ["<s>"], chat_template="{{ messages }}")
    assert Tokenizer.load(folder, trust_remote_code=False, cache_bytes=0).hf.chat_template == "{{ messages }}"
