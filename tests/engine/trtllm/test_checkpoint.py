"""What the adapter reads from a model's folder before the engine starts."""

import json

import pytest

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.trtllm import check_checkpoint
from engine.trtllm import library as library_module
from engine.trtllm.options import planned_limits
from tests.support.trtllm_standin.rig import MODEL

old = pytest.mark.parametrize("profile", ["1.2"])
new = pytest.mark.parametrize("profile", ["1.3+"])

OWN_CODE = {"auto_map": {"AutoConfig": "configuration_toy.ToyConfig"}}


@pytest.fixture
def checkpoint(tmp_path):
    def write(**keys):
        folder = tmp_path / "checkpoint"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(MODEL | keys))
        return folder

    return write


@old
def test_a_release_that_always_runs_a_checkpoints_code_needs_the_flag(library, checkpoint):
    folder = checkpoint(**OWN_CODE)
    check_checkpoint(folder, trust_remote_code=True)
    with pytest.raises(StartupError, match=r"1\.2\.1 always runs\. Add --trust-remote-code"):
        check_checkpoint(folder, trust_remote_code=False)


@pytest.mark.parametrize(
    ("profile", "keys"),
    [("1.3+", OWN_CODE), ("1.2", {}), ("1.2", {"auto_map": {"AutoModel": "modeling_toy.Toy"}})],
)
def test_the_flag_is_not_asked_for_where_no_code_would_run(library, checkpoint, keys):
    assert check_checkpoint(checkpoint(**keys), trust_remote_code=False) is None


@new
def test_an_installed_release_is_not_imported_for_its_version(library, checkpoint, tmp_path, monkeypatch):
    installed = tmp_path / "site" / "tensorrt_llm-1.2.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: tensorrt_llm\nVersion: 1.2.0\n")
    monkeypatch.syspath_prepend(installed.parent)
    monkeypatch.delattr(library_module, "import_library")
    with pytest.raises(StartupError, match=r"1\.2\.0 always runs"):
        check_checkpoint(checkpoint(**OWN_CODE), trust_remote_code=False)


def test_limits_are_planned_without_the_library_or_the_model(tmp_path):
    path = tmp_path / "options.yaml"
    path.write_text("max_batch_size: '8'\nenable_attention_dp: true\n")
    repository = {"tensor_parallel_size": 4, "context_parallel_size": 5, "backend": "tensorrt"}
    flags = {"max_batch_size": 2, "pipeline_parallel_size": 3, "extra_llm_api_options": str(path)}
    limits = planned_limits(EngineConfig("tensorrt-llm", "", 0, 0, llm_options=repository, **flags))
    assert (limits.gpus, limits.max_running_requests) == (4 * 3 * 5, 8 * 3 * 4)
    assert planned_limits(EngineConfig("tensorrt-llm", "", 0, 0)).max_running_requests is None
