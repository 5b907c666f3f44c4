"""Memory limits, packed weights, and the one line that a failed start ends in."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from engine.errors import StartupError
from engine.local import load
from tests.engine.local.tiny import answers, config_for, prompt, request, running, save, save_model


def failure(folder, **options):
    with pytest.raises(StartupError) as caught:
        load(config_for(folder, **options), None)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "int3"}, "no dtype 'int3'"),
        ({"device": "cuda:99"}, "--device cpu"),
        ({"device": "abacus"}, "--device cpu"),
        ({"kv_cache_memory_bytes": 100}, "at least 4096"),
        ({"kv_cache_memory_bytes": 2**60}, "Lower it"),
    ],
)
def test_a_bad_option(llama, options, words):
    assert words in failure(llama, **options)


def test_a_broken_model(llama, tmp_path):
    assert "no config.json" in failure(tmp_path)
    folder = Path(shutil.copytree(llama, tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    for change, words in [
        ({"num_hidden_layers": 3}, "lacks 9 of the weights"),
        ({"hidden_size": 64}, "Cannot load"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code"),
        ({}, "files are whole"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        if not change:
            (folder / "model.safetensors").write_bytes(b"cut short")
        assert words in failure(folder)


SEQ2SEQ = {
    "vocab_size": 96,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "pad_token_id": 0,
}
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
TIED = ENCODER | {"vocab_size": 96, "num_key_value_heads": 2, "tie_word_embeddings": True}
BLIP = {"text_config": TIED, "vision_config": ENCODER | {"image_size": 16}}


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("WhisperForConditionalGeneration", SEQ2SEQ, "transcribes speech"),
        ("BartForConditionalGeneration", SEQ2SEQ, "it is an encoder-decoder model."),
        ("Qwen3ForSequenceClassification", TIED, "classifies texts"),
        ("BertForMaskedLM", TIED, "fills in masked tokens"),
        ("BertLMHeadModel", TIED, "not causal"),
        ("ViTModel", ENCODER, "no class that generates text with a vit model"),
        ("BlipForConditionalGeneration", BLIP, "does not run on text alone"),
    ],
)
def test_a_model_for_another_task_is_refused_with_the_reason(tmp_path, name, options, reason):
    import transformers

    model_class = getattr(transformers, name)
    message = failure(save(model_class(model_class.config_class(**options)), tmp_path))
    assert f"cannot serve {name}" in message and reason in message


async def test_without_torchs_private_test_for_bfloat16_a_cpu_uses_float32(llama, monkeypatch):
    import torch

    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    async with running(llama, dtype="auto", device="cpu") as engine:
        assert engine._worker.runner._shape.dtype == torch.float32


async def test_a_model_that_ignores_our_attention_function_takes_the_plain_path(tmp_path, monkeypatch):
    from transformers import AttentionInterface

    folder = save_model(tmp_path, "phi3")
    async with running(folder) as engine:
        assert engine._worker.runner.batched
        [expected] = await answers(engine, request(prompt(20)))
    monkeypatch.setattr("engine.local.packed._attention", AttentionInterface()["sdpa"])
    async with running(folder) as engine:
        assert not engine._worker.runner.batched
        assert await answers(engine, request(prompt(20))) == [expected]


def test_too_little_memory_for_the_weights(llama, monkeypatch):
    monkeypatch.setattr("engine.local.memory.cgroup_free_bytes", lambda _: [50_000])
    assert "--dtype bfloat16" in failure(llama, device="cpu")


async def test_the_context_shrinks_to_half_of_the_free_memory(llama, monkeypatch):
    monkeypatch.setattr("engine.local.memory.cgroup_free_bytes", lambda _: [2**20])
    async with running(llama, context_length=10_000, device="cpu") as engine:
        assert engine.description.context_length == engine.report().kv_capacity_tokens == 2**19 // 256


async def test_the_cache_is_not_touched_until_it_is_used(llama):
    async with running(llama, device="cpu"):  # so that the libraries are loaded
        before = psutil.Process().memory_info().rss
    async with running(llama, kv_cache_memory_bytes=2**29, device="cpu") as engine:
        await answers(engine, request(prompt(40)))
        assert psutil.Process().memory_info().rss - before < 2**27


def test_cgroup_limits_count_ancestors_and_not_the_page_cache(tmp_path):
    from engine.local.cgroups import cgroup_cores, cgroup_free_bytes

    assert list(cgroup_free_bytes(tmp_path)) == []
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/x\n4:memory:/not/mounted\n0::/pod/server\n",
        "sys/fs/cgroup/pod/server/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "900\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500\n",
        "sys/fs/cgroup/pod/server/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/cpu/x/cpu.cfs_quota_us": "50000\n",
        "sys/fs/cgroup/cpu/x/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_free_bytes(tmp_path)) == [400, 2500]
    assert sorted(cgroup_cores(tmp_path)) == [1, 2]


@pytest.mark.parametrize("kind", ["saved in bfloat16", "full float32", "huge", "tiny", "no packing"])
def test_packing_changes_a_product_by_rounding_only(kind, monkeypatch):
    import torch

    from engine.local.linear import pack

    torch.manual_seed(0)
    weight, bias, x = torch.randn(70, 50), torch.randn(70), torch.randn(1, 9, 50)
    scale = {"huge": 2.0**20, "tiny": 2.0**-20}.get(kind, 1)
    weight, bias = (weight if kind == "full float32" else weight.bfloat16().float()) * scale, bias * scale
    if kind == "no packing":
        monkeypatch.setattr(torch.ops, "quantized", None)
        monkeypatch.setattr(torch.ops, "mkldnn", None)
    expected = x.double() @ weight.double().T + bias
    assert (pack(weight, bias)(x) - expected).norm() < 1e-6 * expected.norm()
