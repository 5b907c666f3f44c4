"""The advertised context is the engine's real one, which is shorter when the KV cache is small."""

import pytest

from engine.errors import PromptTooLong
from tests.support.trtllm_standin.rig import CONTEXT, write_model

SMALL = {"kv_cache_config": {"max_tokens": 640}}


async def test_a_small_cache_shortens_the_context(start, caplog):
    rig = start(llm_options=SMALL)
    assert rig.engine.description.context_length == 640
    assert "The KV cache holds 640 tokens" in caplog.text
    assert len(await rig.tokens(1, [9] * 639)) == 1
    with pytest.raises(PromptTooLong) as refusal:
        await rig.run(1, [9] * 640)
    assert (refusal.value.limit, refusal.value.count, len(rig.worker.calls)) == (640, 640, 1)


async def test_a_cache_that_keeps_only_a_window_does_not(start):
    rig = start(llm_options={"kv_cache_config": {"max_tokens": 640, "max_attention_window": [128]}})
    assert rig.engine.description.context_length == CONTEXT
    assert len(await rig.tokens(1, [9] * 1000)) == 1


async def test_a_models_own_window_counts_only_where_the_engine_uses_it(start, profile, tmp_path):
    rig = start(write_model(tmp_path / "windowed", sliding_window=128), llm_options=SMALL)
    assert rig.engine.description.context_length == rig.worker.max_length
    assert rig.worker.max_length == (640 if profile == "1.2" else CONTEXT)


async def test_a_late_refusal_is_about_the_prompts_length_and_corrects_the_context(start):
    rig = start()
    rig.worker.max_length = 500
    with pytest.raises(PromptTooLong) as refusal:
        await rig.run(1, [9] * 600)
    assert (refusal.value.limit, refusal.value.count) == (500, 600)
    assert rig.engine.description.context_length == 500
    assert len(await rig.tokens(1, [9] * 499)) == 1


@pytest.mark.parametrize("profile", ["1.2"])
async def test_with_no_statistics_only_a_refusal_tells_an_old_releases_context(start):
    rig = start(llm_options=SMALL | {"enable_iter_perf_stats": False})
    assert rig.engine.description.context_length == CONTEXT
    with pytest.raises(PromptTooLong):
        await rig.run(1, [9] * 700)
    assert rig.engine.description.context_length == 640
