"""Idle OpenMP threads sleep, however the engine is started, unless the user has chosen otherwise."""

import os
import re
import subprocess
import sys

import psutil
import pytest

from engine.openmp import WAIT_VARIABLES, set_wait_policy
from tests.engine.local.tiny import save_chat_model
from tests.support.models import EMBEDDER, model_folder
from tests.support.server import ROOT, spawn

HOST_PROGRAM = """
import asyncio, sys
from openai_frontend import load_settings, open_server

async def main():
    async with open_server(load_settings(sys.argv[1], engine="embedded")):
        pass

asyncio.run(main())
"""
# What a worker of a Ray cluster runs before it loads its model, without the parts that need the cluster.
WORKER_PROGRAM = """
from unittest import mock
from openai_frontend import load_settings
from openai_frontend.cluster import application

with mock.patch.multiple(application, serve=mock.DEFAULT, keep_replica_on_loopback=mock.DEFAULT):
    application._enter_worker(load_settings("org/model"), needs_torch=True)
import torch
"""

needs_gnu_openmp = pytest.mark.skipif(sys.platform != "linux", reason="reads the report of GNU's runtime")


@pytest.fixture(autouse=True)
def no_policy(monkeypatch):
    for name in WAIT_VARIABLES:
        monkeypatch.setenv(name, "")  # so that whatever the test sets is undone
        monkeypatch.delenv(name)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


def spin_counts(log):
    """How long a waiting thread spins, as each runtime reported when it was loaded."""
    return [int(count) for count in re.findall(r"GOMP_SPINCOUNT = '(\d+)'", log)]


def run_python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("name", "value"), [("OMP_WAIT_POLICY", "active"), ("GOMP_SPINCOUNT", "500"), ("KMP_BLOCKTIME", "5")]
)
def test_a_users_choice_is_left_alone(monkeypatch, caplog, name, value):
    monkeypatch.setenv(name, value)
    before = dict(os.environ)
    set_wait_policy()
    assert os.environ == before
    assert not caplog.records


@pytest.mark.parametrize(("torch", "warnings"), [(None, 0), (object(), 1)], ids=["in time", "too late"])
def test_a_call_after_torch_is_imported_warns_once(monkeypatch, caplog, torch, warnings):
    monkeypatch.setitem(sys.modules, "torch", torch)
    set_wait_policy()
    set_wait_policy()
    assert os.environ["OMP_WAIT_POLICY"] == "passive"
    assert caplog.text.count("already imported") == warnings


@pytest.mark.slow
@needs_gnu_openmp
def test_an_embedding_model_in_a_child_process_does_not_spin():
    with spawn(model_folder(EMBEDDER), "--model-control-mode", "explicit", "--load-model", "*") as server:
        assert psutil.Process(server.process.pid).children()
        assert set(spin_counts(server.log)) == {0}


@pytest.mark.slow
@needs_gnu_openmp
def test_verify_does_not_spin(model, tmp_path):
    options = ["--engine", "embedded", "--max-tokens", 1, "--write-expect", tmp_path / "answers.json"]
    assert set(spin_counts(run_python("-m", "openai_frontend", "verify", model, *options))) == {0}


@pytest.mark.slow
@needs_gnu_openmp
def test_a_program_that_uses_the_python_api_does_not_spin(model):
    assert set(spin_counts(run_python("-c", HOST_PROGRAM, model))) == {0}


@pytest.mark.slow
@needs_gnu_openmp
def test_a_ray_worker_does_not_spin():
    assert set(spin_counts(run_python("-c", WORKER_PROGRAM))) == {0}
