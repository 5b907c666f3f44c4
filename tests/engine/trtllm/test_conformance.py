"""The conformance suite on both profiles of the stand-in, and on a real GPU when asked:

    TRTLLM_TEST_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct python -m pytest tests/engine/trtllm -k RealGpu

The model must have SmolLM2's tokenizer. TRTLLM_TEST_OPTIONS may name an options file to start it with.
"""

import json
import os
from pathlib import Path

import pytest

from engine.config import EngineConfig
from engine.load import load_engine
from tests.support.conformance import EngineConformance
from tests.support.models import SMOL, hf_tokenizer, model_folder
from tests.support.trtllm_standin.activate import standin


def config_for(folder, **options):
    model = json.loads(Path(folder, "config.json").read_text())
    return EngineConfig("tensorrt-llm", folder, 8192, model["vocab_size"], max_batch_size=4, **options)


class OnStandin(EngineConformance):
    patience = 5.0  # filling the context takes over eight seconds
    options = ()

    @pytest.fixture(scope="class")
    @classmethod
    def loaded_engine(cls):
        with standin(cls.profile) as library:
            config = config_for(model_folder(SMOL, weights=False), llm_options=dict(cls.options))
            engine = load_engine(config, hf_tokenizer())
            cls.worker = library._standin.worker.RECENT[-1]
            yield engine

    def backend_is_busy(self):
        return self.worker.live > 0


class TestOld(OnStandin):
    profile = "1.2"


class TestOldWithCppSampler(OnStandin):
    profile = "1.2"
    options = (("sampler_type", "TRTLLMSampler"),)


class TestNew(OnStandin):
    profile = "1.3+"


if os.environ.get("TRTLLM_TEST_MODEL"):

    @pytest.mark.timeout(3600)
    class TestRealGpu(EngineConformance):
        tolerance = 1.0  # bfloat16

        @pytest.fixture(scope="class")
        @classmethod
        def loaded_engine(cls):
            model = os.environ["TRTLLM_TEST_MODEL"]
            folder = model if os.path.isdir(model) else model_folder(model)
            config = config_for(folder, extra_llm_api_options=os.environ.get("TRTLLM_TEST_OPTIONS"))
            return load_engine(config, hf_tokenizer())
