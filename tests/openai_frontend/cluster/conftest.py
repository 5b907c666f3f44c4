"""The Ray cluster of the slow tests. It ends with their module, since even an idle one costs CPU."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from openai_frontend.cluster.environment import LOOPBACK, NO_REPORTS
from tests.support.redis_server import redis_server
from tests.support.server import ROOT, wait_until


@dataclass
class Nodes:
    address: str
    proxy_url: str
    store_url: str
    env: dict
    process: psutil.Process


@pytest.fixture(scope="module")
def ray_env():
    """Keeps Ray's files and its token out of the user's folders. A socket's path must be short."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(16), "XDG_DATA_HOME": folder}


@pytest.fixture(scope="module")
def nodes(ray_env):
    env = {**ray_env, **LOOPBACK, **NO_REPORTS, "RAY_AUTH_MODE": "token", "RAY_worker_niceness": "0"}
    # On a busy machine, Serve would kill a proxy that takes over five seconds to start.
    env |= {f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S": "120" for check in ("READY", "HEALTH")}
    ready, log = (Path(env["RAY_TMPDIR"], name) for name in ("ready", "nodes.log"))
    ready.touch()
    command = [sys.executable, "-m", "tests.openai_frontend.cluster.nodes", ready]
    with redis_server() as store_url, log.open("w") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=os.environ | env, cwd=ROOT
        )
        try:
            wait_until(lambda: ready.read_text() or process.poll() is not None, 170)
            assert process.poll() is None, log.read_text()
            yield Nodes(*json.loads(ready.read_text()), store_url, env, psutil.Process(process.pid))
        finally:
            started = []
            with suppress(psutil.NoSuchProcess):
                started = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            process.stdin.close()
            for survivor in psutil.wait_procs(started, 30)[1]:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()
            process.wait()
