"""The real command: start-up mistakes, signals and exit statuses."""

import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.models import SMOL, model_folder
from tests.support.server import NAME, ROOT, replay_arguments, spawn, sse_data, wait_until


def failure(*arguments, env=None):
    """The one line that a failed start ends in."""
    with spawn(*arguments, env=env, wait=False) as server:
        assert server.process.wait(120) == 1
        assert "Traceback" not in server.log
        last = server.log.splitlines()[-1]
    assert last.startswith("error: ")
    return last


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "openai_frontend", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--served-model-name" in result.stdout
    assert not imported & {"torch", "transformers", "fastapi", "numpy", "pydantic"}


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in failure(SMOL, "--port", port)


def test_a_missing_folder(tmp_path):
    assert "There is no folder" in failure(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("code", "advice"), [("RepoNotFound", "Check the name"), ("GatedRepo", "Accept its terms")]
)
def test_a_model_that_the_hub_refuses(code, advice, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if code == "RepoNotFound" else 403)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        try:
            assert advice in failure("some/model", env=env)
        finally:
            hub.shutdown()


def streamed_lines(server, max_tokens):
    body = {"model": NAME, "prompt": "hi", "stream": True, "max_tokens": max_tokens}
    with server.clients.http.stream("POST", "/v1/completions", json=body) as response:
        yield from (line for line in response.iter_lines() if line)


def test_a_cached_model_starts_offline_without_torch_and_drains_on_sigterm():
    model_folder(SMOL, weights=False)
    arguments = [SMOL, "--engine", "replay", "--served-model-name", NAME, "--replay-step-ms", "20"]
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{nobody.getsockname()[1]}"}
        with spawn(*arguments, env=env) as server:
            assert "replay engine, context of 8192 tokens" in server.log
            curl = next(line for line in server.log.splitlines() if line.startswith("curl "))
            assert (
                '"chat.completion"' in subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
            )
            maps = Path(f"/proc/{server.process.pid}/maps")
            assert sys.platform != "linux" or not {"libtorch", "grpc"} & set(
                maps.read_text().replace("_", "/").split("/")
            )

            short, endless = streamed_lines(server, 100), streamed_lines(server, 8000)
            next(short), next(endless)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.clients.http.get("/health/ready").status_code == 503)
            assert server.clients.http.get("/health").status_code == 200
            assert server.clients.chat().status_code == 503
            assert list(short)[-1] == "data: [DONE]"
            endless.close()
            assert server.process.wait(60) == 0
            assert "Traceback" not in server.log


def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event(tmp_path):
    with spawn(*replay_arguments(tmp_path), "--replay-step-ms", "50", "--shutdown-timeout", "0.2") as server:
        lines = streamed_lines(server, 8000)
        next(lines)
        server.process.send_signal(signal.SIGTERM)
        assert sse_data("\n".join(lines))[-1]["error"]["code"] == "service_unavailable"
        assert server.process.wait(60) == 0
