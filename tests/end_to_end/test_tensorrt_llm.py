"""The real command over the stand-in for TensorRT-LLM: what happens when its engine dies."""

import pytest

from tests.support.models import SMOL, model_folder
from tests.support.server import NAME, spawn, sse_data, wait_until
from tests.support.trtllm_standin.activate import environment

pytestmark = pytest.mark.slow


def serve_until_death(profile, *arguments):
    flags = [
        "--engine",
        "tensorrt-llm",
        "--served-model-name",
        NAME,
        "--engine-stall-timeout",
        "3",
        *arguments,
    ]
    return spawn(model_folder(SMOL), *flags, env=environment(profile, step_ms=5, die_after=100))


def last_event_of_a_long_stream(clients):
    assert clients.chat(max_tokens=3, ignore_eos=True).json()["usage"]["completion_tokens"] == 3
    return sse_data(clients.chat(max_tokens=1000, ignore_eos=True, stream=True).text)[-1]


@pytest.mark.parametrize("profile", ["1.2", "1.3+"])
def test_in_process_the_stream_fails_health_turns_and_the_server_exits(profile):
    with serve_until_death(profile) as server:
        assert last_event_of_a_long_stream(server.clients)["error"]["code"] == "service_unavailable"
        assert server.clients.http.get("/health").status_code == 503
        assert server.process.wait(60) == 1


def test_in_a_child_process_the_engine_is_restarted():
    with serve_until_death("1.3+", "--devices", "0") as server:
        assert last_event_of_a_long_stream(server.clients)["error"]["code"] == "service_unavailable"
        assert server.clients.http.get("/health").status_code == 200
        wait_until(lambda: server.clients.chat(max_tokens=1).status_code == 200, 120)
