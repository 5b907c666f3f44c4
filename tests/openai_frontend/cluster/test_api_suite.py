"""The API tests, unchanged, against two replicas on two nodes."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT

SUITES = [
    "test_chat.py",
    "test_completions.py",
    "test_refusals.py",
    "test_tool_calls.py",
    "test_messages.py",
    "test_dialects_agree.py",
    "test_playground_files.py",
    "test_sagemaker.py",
    "responses",
]


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_api_suite_passes(nodes):
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "tests.openai_frontend.cluster.on_ray"]
    command += [f"tests/openai_frontend/api/{suite}" for suite in SUITES]
    env = {**os.environ, **nodes.env, "NODES_ADDRESS": nodes.address, "NODES_STORE": nodes.store_url}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    print(result.stdout[-20_000:], result.stderr[-2000:])
    assert result.returncode == 0
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 250
