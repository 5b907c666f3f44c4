import httpx
import pytest

from tests.openai_frontend.api.kserve.clients import KSERVE, SCRIPT, TRANSPORTS, Triton
from tests.support.server import replay

LIMITS = ("--max-body-bytes", 200_000, "--max-json-values", 2000, "--max-model-len", 100_000)


@pytest.fixture(scope="package")
def server():
    """At this pace, filling the context takes far longer than any test waits."""
    with replay(SCRIPT, *KSERVE, *LIMITS, "--replay-step-ms", 2) as running:
        yield running


@pytest.fixture(params=TRANSPORTS)
def triton(request, server):
    with Triton(server, request.param) as client:
        yield client


@pytest.fixture
def rpc(server):
    with Triton(server, "grpc") as client:
        yield client


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.urls["kserve"], timeout=60, trust_env=False) as client:
        yield client
