import re
from functools import cache

import pytest

from openai_frontend.models.template import ChatTemplate
from openai_frontend.models.text import Tokenizer
from tests.support import vocabularies
from tests.support.models import GRANITE, SMOL, model_folder
from tests.support.templates import template_text

PUBLISHED = {"smol": SMOL, "granite": GRANITE}
SPECIAL = re.compile(r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</assistant>|｜DSML｜")
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<b>"]


class Model:
    def __init__(self, source, tokenizer):
        self.source = source
        self.tokenizer = tokenizer
        self.template = ChatTemplate(source, tokenizer)

    def text(self, conversation):
        return self.template.render(conversation).text

    def ids(self, conversation):
        return self.tokenizer.encode_prompt(self.template.render(conversation), None)

    def controls(self, conversation):
        """The added tokens among the prompt's ids."""
        spellings = {number: token for token, number in self.tokenizer.added_tokens.items()}
        return [spellings[number] for number in self.ids(conversation) if number in spellings]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A published model, or a template, by its name in trl or as text, with a tokenizer for its markers."""

    @cache
    def load(folder):
        return Tokenizer.load(folder, trust_remote_code=False, cache_bytes=1 << 20)

    @cache
    def train(special):
        folder = tmp_path_factory.mktemp("tokenizer")
        return vocabularies.byte_level(folder, special, ADDED, bos_token="<s>", eos_token="</s>")

    @cache
    def model(name):
        if name in PUBLISHED:
            tokenizer = load(model_folder(PUBLISHED[name], weights=False))
            return Model(tokenizer.hf.chat_template, tokenizer)
        source = name if "{" in name else template_text(name)
        return Model(source, load(train(tuple(sorted({"<s>", "</s>", *SPECIAL.findall(source)})))))

    return model
