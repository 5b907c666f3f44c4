"""The conformance suite against each backend's stand-in, and against a real server when one is named."""

import os

import pytest

from tests.engine.remote_triton.standins import connect, start
from tests.support.conformance import EngineConformance


class AgainstStandIn(EngineConformance):
    without_effect = frozenset({"json_schema", "regex", "grammar"})  # the toy model knows no grammars

    @pytest.fixture(scope="class")
    @classmethod
    def loaded_engine(cls):
        from tests.support.triton_standin import KINDS

        cls.standin = start(cls.kind, guided_decoding_backend="xgrammar")
        yield connect(cls.standin.url, KINDS[cls.kind])
        cls.standin.stop()

    def backend_is_busy(self):
        return bool(self.standin.active)


class TestTokenLevel(AgainstStandIn):
    kind = "tokens"


class TestEnsemble(AgainstStandIn):
    kind = "ensemble"


class TestBls(AgainstStandIn):
    kind = "bls"


class TestLlmApi(AgainstStandIn):
    kind = "llmapi"


class TestVllm(AgainstStandIn):
    kind = "vllm"


class TestRealTriton(EngineConformance):
    """The server must hold SmolLM2-135M-Instruct, in decoupled mode."""

    __test__ = bool(os.environ.get("TEST_TRITON_URL"))

    @pytest.fixture(scope="class")
    @classmethod
    def loaded_engine(cls):
        environ = os.environ
        length = int(environ.get("TEST_TRITON_MAX_MODEL_LEN", 2048))
        return connect(
            environ["TEST_TRITON_URL"], environ.get("TEST_TRITON_MODEL", ""), context_length=length
        )
