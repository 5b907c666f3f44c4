"""Kinds of checkpoint that need care: their own code, a hybrid cache, MLA, Mistral's format."""

import json
import shutil
from types import SimpleNamespace

import pytest

from engine.config import EngineConfig
from engine.errors import PromptTooLong, StartupError
from engine.protocol import Constraint
from engine.trtllm import availability, check_checkpoint
from engine.trtllm import library as library_module
from engine.trtllm.options import planned_limits
from tests.support.models import SMOL, hf_tokenizer, model_folder
from tests.support.trtllm_standin.rig import MODEL, load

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


@old
async def test_a_local_folders_code_runs_only_with_the_flag(start, checkpoint):
    folder = checkpoint(**OWN_CODE)
    ran = folder / "ran"
    (folder / "configuration_toy.py").write_text(f"open({str(ran)!r}, 'w').close()")
    with pytest.raises(StartupError, match="--trust-remote-code"):
        start(str(folder))
    assert not ran.exists()
    start(str(folder), trust_remote_code=True)
    assert ran.exists()


@pytest.mark.parametrize("model_type", ["nemotron_h", "qwen3_next"])
async def test_a_hybrid_model_starts_without_block_reuse_where_it_must(
    start, profile, checkpoint, model_type
):
    rig = start(str(checkpoint(model_type=model_type)), kv_cache_free_gpu_memory_fraction=0.5)
    cache = rig.worker.args.kv_cache_config
    assert (cache.enable_block_reuse, cache.free_gpu_memory_fraction) == (profile != "1.2", 0.5)


@pytest.fixture
def gpu(monkeypatch):
    """Makes the driver and the stand-in report a GPU with this SM version."""

    def install(sm):
        def capability(device, major, minor):
            major.contents.value, minor.contents.value = divmod(sm, 10)
            return 0

        driver = SimpleNamespace(
            nvmlInit_v2=lambda: 0,
            nvmlDeviceGetCount_v2=lambda count: setattr(count.contents, "value", 1),
            nvmlDeviceGetHandleByIndex_v2=lambda index, device: 0,
            nvmlDeviceGetCudaComputeCapability=capability,
            nvmlShutdown=lambda: 0,
        )
        monkeypatch.setattr(availability.ctypes, "CDLL", lambda name: driver)
        monkeypatch.setenv("TRTLLM_STANDIN_SM", str(sm))

    return install


@pytest.mark.parametrize("keys", [{"kv_lora_rank": 512}, {"llm_config": {"kv_lora_rank": 512}}])
async def test_mla_on_a_gpu_that_cannot_chunk_it_bounds_the_prompt(start, checkpoint, gpu, keys):
    gpu(89)
    rig = start(str(checkpoint(**keys)), max_num_tokens=50)
    assert rig.engine.description.max_prompt_tokens == 50
    with pytest.raises(PromptTooLong):
        await rig.run(1, [9] * 51)
    assert len(await rig.tokens(1, [9] * 50)) == 1


@pytest.mark.parametrize(("sm", "keys"), [(90, {"kv_lora_rank": 512}), (89, {})])
@new
async def test_other_models_and_gpus_keep_chunked_prefill(start, checkpoint, gpu, sm, keys):
    gpu(sm)
    rig = start(str(checkpoint(**keys)), max_num_tokens=50)
    assert len(await rig.tokens(1, [9] * 51)) == 1


@pytest.fixture
def mistral(tmp_path):
    folder = tmp_path / "mistral"
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps({"dim": 16, "vocab_size": 49152}))
    (folder / "tekken.json").write_text("{}")
    return str(folder)


async def test_mistrals_format_is_named_to_the_engine_which_gets_the_servers_tokenizer(start, mistral):
    rig = start(mistral, vocab_size=49152, hf_tokenizer=hf_tokenizer())
    assert rig.worker.args.checkpoint_format == "mistral"
    tokens = await rig.tokens(constraint=Constraint("regex", "7"))
    assert hf_tokenizer().decode(tokens) == "7<|im_end|>"


@old
def test_mistrals_format_on_a_release_without_its_reader(library, mistral, monkeypatch):
    find_spec = library_module.find_spec
    monkeypatch.setattr(
        library_module, "find_spec", lambda name: None if "mistral" in name else find_spec(name)
    )
    with pytest.raises(StartupError, match=r"1\.2\.1 cannot read\. Use 1\.3\.0rc29"):
        load(mistral)


@pytest.mark.parametrize("reaches_grammars", [True, False])
@new
async def test_constraints_are_withheld_if_grammars_ignore_the_servers_tokenizer(
    start, tmp_path, monkeypatch, reaches_grammars
):
    smol = model_folder(SMOL, weights=False)
    folder = shutil.copytree(smol, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    own = json.loads((folder / "tokenizer.json").read_text())
    ids = own["model"]["vocab"]
    ids["4"], ids["5"] = ids["5"], ids["4"]
    (folder / "tokenizer.json").write_text(json.dumps(own))
    monkeypatch.setenv("TRTLLM_STANDIN_OWN_TOKENIZER", "0" if reaches_grammars else "1")

    rig = start(str(folder), vocab_size=49152, tokenizer=smol, hf_tokenizer=hf_tokenizer())
    description = rig.engine.description
    assert ("json_schema" in description.features) == reaches_grammars
    assert ("--tokenizer" in description.remedies.get("json_schema", "")) != reaches_grammars
