from functools import cache, partial

import pytest

from openai_frontend.models.text import Tokenizer
from tests.support import vocabularies
from tests.support.models import GRANITE, SMOL, model_folder

PUBLISHED = {
    "smol": SMOL,
    "granite": GRANITE,
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
TRAINED = {
    "llama": partial(vocabularies.llama, legacy=False),
    "llama-legacy": partial(vocabularies.llama, legacy=True),
    "awkward": vocabularies.awkward,
    "word-ends": vocabularies.word_ends,
    "python-sentencepiece": vocabularies.python_sentencepiece,
    "python-bytes": vocabularies.python_bytes,
}
SLOW = {"gpt2", "xlm-roberta"}


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    @cache
    def load(name):
        if name in PUBLISHED:
            folder = model_folder(PUBLISHED[name], weights=False)
        else:
            folder = TRAINED[name](tmp_path_factory.mktemp(name))
        return Tokenizer.load(folder, trust_remote_code=False, cache_bytes=1 << 20)

    return load


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in PUBLISHED | TRAINED],
)
def tokenizer(request, load):
    return load(request.param)
