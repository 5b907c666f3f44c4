"""What only a GPU can show. The engine's other tests also run on CUDA wherever there is a GPU."""

import json

import psutil
import pytest

from engine.errors import EngineError
from tests.engine.local.tiny import answers, prompt, request, running, save_model
from tests.support.adapters import make_adapter
from tests.support.models import EMBEDDER, model_folder
from tests.support.server import spawn

SCHEMA = {
    "type": "object",
    "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 14}},
    "required": ["days"],
    "additionalProperties": False,
}


@pytest.fixture(scope="session", autouse=True)
def torch():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
async def test_the_defaults_use_the_gpu_and_closing_frees_it(torch, tmp_path, family):
    folder = save_model(tmp_path, family)
    async with running(folder, dtype="auto") as engine:  # cuBLAS keeps a workspace from its first use
        await answers(engine, request(prompt(20)))
    before = torch.cuda.memory_allocated()
    async with running(folder, dtype="auto") as engine:
        await answers(engine, request(prompt(20)))
        assert torch.cuda.memory_allocated() > before
    assert torch.cuda.memory_allocated() == before


async def test_running_out_of_gpu_memory_fails_one_request(torch, llama):
    async with running(llama) as engine:
        [expected] = await answers(engine, request(prompt(9)))
        run = engine._worker.runner.run

        def run_out_of_memory(chunks):
            if chunks[0].sequence.request.cache_salt == "huge":
                torch.empty(2**42, device="cuda")
            return run(chunks)

        engine._worker.runner.run = run_out_of_memory
        with pytest.raises(EngineError, match="out of memory"):
            await answers(engine, request(prompt(9), salt="huge"))
        assert await answers(engine, request(prompt(9))) == [expected]


@pytest.mark.slow
def test_the_server_runs_a_model_on_its_devices_in_a_child_process(chat_model, tmp_path):
    adapter = make_adapter(tmp_path, model=chat_model, strength=0.2)
    with spawn(chat_model, "--devices", 0, "--lora-modules", f"tuned={adapter}") as server:
        assert "torch.bfloat16 on cuda:0, batched" in server.log
        children = psutil.Process(server.process.pid).children()
        assert [child.environ()["CUDA_VISIBLE_DEVICES"] for child in children] == ["0"]

        def create(model=chat_model, **fields):
            messages = [{"role": "user", "content": "For how many days should I go to Paris?"}]
            completions = server.clients.openai.chat.completions
            return completions.create(model=model, messages=messages, temperature=0, max_tokens=60, **fields)

        create()
        reply = create()
        assert reply.usage.prompt_tokens_details.cached_tokens > 0
        text = reply.choices[0].message.content
        assert "".join(chunk.choices[0].delta.content or "" for chunk in create(stream=True)) == text
        assert create("tuned").choices[0].message.content != text
        reply = create(
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
        )
        assert 1 <= json.loads(reply.choices[0].message.content)["days"] <= 14


@pytest.mark.slow
def test_the_server_embeds_on_the_gpu_as_it_does_on_the_cpu():
    import numpy as np

    model_folder(EMBEDDER)
    texts = ["Cats purr.", "Berlin has 3.7 million people."]
    vectors = []
    for options in (["--devices", 0], ["--device", "cpu"]):
        with spawn(EMBEDDER, *options) as server:
            reply = server.clients.openai.embeddings.create(model=EMBEDDER, input=texts)
            vectors.append([item.embedding for item in reply.data])
    np.testing.assert_allclose(*vectors, atol=1e-4)
