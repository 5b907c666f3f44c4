"""The conformance suite, on a tiny random model. The tests of `verify` run its checks on real weights."""

import pytest

from engine.load import load_engine
from tests.engine.local.tiny import config_for
from tests.support.adapters import make_adapter
from tests.support.conformance import EngineConformance
from tests.support.models import hf_tokenizer


class TestConformance(EngineConformance):
    patience = 10.0  # This model writes 8,192 tokens in not much more.

    @pytest.fixture(scope="class")
    @classmethod
    def loaded_engine(cls, chat_model, tmp_path_factory):
        adapter = make_adapter(tmp_path_factory.mktemp("adapter"), model=chat_model)
        config = config_for(
            chat_model,
            context_length=8192,
            vocab_size=len(hf_tokenizer()),
            max_batch_size=3,
            adapters={"a": adapter},
        )
        return load_engine(config, hf_tokenizer())
