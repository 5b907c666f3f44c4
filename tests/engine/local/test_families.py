"""Every architecture gets its own forward pass's tokens, on the path that is expected for it."""

import logging

import pytest

from tests.engine.local.tiny import (
    answers,
    prompt,
    reference_logprobs,
    reference_model,
    request,
    running,
    save_model,
)

WINDOW = {"sliding_window": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
GRANITE = {
    "embedding_multiplier": 3,
    "logits_scaling": 2,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
GRANITE_4 = (
    GRANITE
    | MAMBA
    | {
        "shared_intermediate_size": 48,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
    }
)
SHORT = {"original_max_position_embeddings": 32}
LLAMA3 = SHORT | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": 16,
}
NO_GROUPS = {"num_key_value_heads": "omit"}

CASES = {
    "llama": ("Fused", "llama", {}),
    "llama with biases": ("Fused", "llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "llama 3": ("Fused", "llama", {"rope_scaling": LLAMA3}),
    "llama with yarn": ("Fused", "llama", {"rope_scaling": SHORT | {"rope_type": "yarn", "factor": 8.0}}),
    "mistral": ("Fused", "mistral", {"sliding_window": None}),
    "qwen2": ("Fused", "qwen2", {}),
    "qwen3": ("Fused", "qwen3", {"head_dim": 16}),
    "smollm3": ("Fused", "smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("Fused", "granite", GRANITE),
    "granite 4": ("Fused", "granitemoehybrid", GRANITE_4),
    "granite 4 without rope": ("Fused", "granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}),
    "llama with gelu": ("Packed", "llama", {"hidden_act": "gelu"}),
    "cohere": ("Packed", "cohere", {}),
    "gemma": ("Packed", "gemma", {"head_dim": 8}),
    "glm4": ("Packed", "glm4", {"head_dim": 8}),
    "gpt_neox": ("Packed", "gpt_neox", NO_GROUPS),
    "mixtral": ("Packed", "mixtral", EXPERTS),
    "olmo": ("Packed", "olmo", {"clip_qkv": 1.0}),
    "olmo2": ("Packed", "olmo2", {}),
    "phi": ("Packed", "phi", {}),
    "phi3": ("Packed", "phi3", {}),
    "qwen3_moe": ("Packed", "qwen3_moe", QWEN_EXPERTS),
    "starcoder2": ("Packed", "starcoder2", {}),
    "granitemoe": ("Packed", "granitemoe", GRANITE | EXPERTS),
    "granite 4 with experts": ("Packed", "granitemoehybrid", GRANITE_4 | EXPERTS),
    "mistral with a window": ("Plain", "mistral", WINDOW),
    "qwen2 with a window": ("Plain", "qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "phi3 with a window": ("Plain", "phi3", WINDOW),
    "gemma2": ("Plain", "gemma2", MIXED | {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 3.0}),
    "gemma3": ("Plain", "gemma3_text", MIXED),
    "cohere2": ("Plain", "cohere2", WINDOW | {"layer_types": MIXED["layer_types"]}),
    "olmo3": ("Plain", "olmo3", MIXED),
    "gpt_oss": ("Plain", "gpt_oss", MIXED | EXPERTS),
    "gpt2": ("Plain", "gpt2", NO_GROUPS),
    "opt": ("Plain", "opt", NO_GROUPS | {"ffn_dim": 48, "init_std": 0.2}),
    "bloom": ("Plain", "bloom", NO_GROUPS),
    "dynamic rope": (
        "Plain",
        "llama",
        {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16},
    ),
    "longrope": ("Plain", "phi3", SHORT | {"rope_scaling": LONGROPE}),
    "lfm2": ("Plain", "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "qwen3_next": ("Plain", "qwen3_next", QWEN_EXPERTS | LINEAR_ATTENTION),
    "granite 4 with mamba": (
        "Plain",
        "granitemoehybrid",
        GRANITE_4 | {"layer_types": ["mamba", "attention"]},
    ),
    "mamba": ("Plain", "mamba", {"state_size": 4, "intermediate_size": "omit"}),
    "recurrent_gemma": (
        "Plain",
        "recurrent_gemma",
        {"num_hidden_layers": 3, "attention_window_size": 8, "lru_width": 32},
    ),
}
QUICK = {
    *("llama with biases", "qwen3", "smollm3", "granite 4", "mixtral", "phi3", "mistral with a window"),
    *("gemma2", "gemma3", "gpt_oss", "gpt2", "dynamic rope", "longrope", "lfm2", "granite 4 with mamba"),
}
PROMPTS = [prompt(45, 1), prompt(29, 2), prompt(1, 3)]  # the second crosses LongRoPE's switch as it decodes


def own_tokens(name, folder, model, ids, count):
    """The model's greedy tokens with their logprobs, by the slowest and surest means."""
    import torch

    if name == "dynamic rope":  # where cached keys keep old frequencies, so `generate` is the definition
        output = reference_model(folder).generate(
            torch.tensor([ids]),
            max_new_tokens=count,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        rows = torch.cat(output.logits).log_softmax(-1)
    else:
        rows, ids = [], list(ids)
        for _ in range(count):
            rows.append(reference_logprobs(model, ids)[-1])
            ids.append(int(rows[-1].argmax()))
    return [int(row.argmax()) for row in rows], [float(row.max()) for row in rows]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
async def test_a_family_gives_its_own_tokens_and_logprobs(name, tmp_path, caplog):
    path, family, options = CASES[name]
    folder = save_model(tmp_path, family, **options)
    requests = [request(ids, 8, logprobs=0) for ids in PROMPTS] + [request(PROMPTS[0], 1, prompt_logprobs=0)]
    async with running(folder, max_num_tokens=20) as engine:
        assert type(engine._worker.runner).__name__ == f"{path}Runner"
        *generated, scored = await answers(engine, *requests)

    model = reference_model(folder)
    for ids, answer in zip(PROMPTS, generated, strict=True):
        tokens, logprobs = own_tokens(name, folder, model, ids, 8)
        assert answer.token_ids == tokens
        assert [entry.logprob for entry in answer.logprobs] == pytest.approx(logprobs, abs=2e-4)
    rows = reference_logprobs(model, PROMPTS[0])
    expected = [float(row[token]) for row, token in zip(rows, PROMPTS[0][1:], strict=False)]
    assert [entry.logprob for entry in scored.prompt_logprobs] == pytest.approx(expected, abs=2e-4)
    if family != "recurrent_gemma":  # which keeps state in its layers, and so runs without a cache
        ours = [record for record in caplog.records if record.name.startswith("engine.")]
        assert [record.getMessage() for record in ours if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("step_tokens", [150, 512])
async def test_a_prompt_of_several_attention_tiles(tmp_path, step_tokens):
    folder, ids = save_model(tmp_path, max_position_embeddings=512), prompt(300)
    async with running(folder, context_length=512, max_num_tokens=step_tokens) as engine:
        [scored] = await answers(engine, request(ids, 1, prompt_logprobs=0))
    rows = reference_logprobs(reference_model(folder), ids)
    expected = [float(row[token]) for row, token in zip(rows, ids[1:], strict=False)]
    assert [entry.logprob for entry in scored.prompt_logprobs] == pytest.approx(expected, abs=2e-4)


async def test_a_batched_path_that_disagrees_with_the_model_is_not_used(tmp_path, monkeypatch):
    from engine.local import fused

    folder = save_model(tmp_path)
    async with running(folder) as engine:
        [expected] = await answers(engine, request(PROMPTS[0]))
    monkeypatch.setattr(fused, "silu", lambda x: x.relu())
    async with running(folder) as engine:
        assert not engine._worker.runner.batched
        assert await answers(engine, request(PROMPTS[0])) == [expected]


@pytest.mark.parametrize("name", ["qwen3", "granite 4", "phi3", "gemma3"])
async def test_bfloat16_stays_close_to_float32(name, tmp_path):
    path, family, options = CASES[name]
    folder = save_model(tmp_path, family, **options)
    async with running(folder, dtype="bfloat16", max_num_tokens=20) as engine:
        assert type(engine._worker.runner).__name__ == f"{path}Runner"
        generated = await answers(engine, *[request(ids, logprobs=0) for ids in PROMPTS])
    model = reference_model(folder)
    for ids, answer in zip(PROMPTS, generated, strict=True):
        rows = reference_logprobs(model, ids + answer.token_ids[:-1])[len(ids) - 1 :]
        expected = [float(row[token]) for row, token in zip(rows, answer.token_ids, strict=True)]
        assert [entry.logprob for entry in answer.logprobs] == pytest.approx(expected, abs=0.15)
