"""What needs the frontend and the TensorRT-LLM adapter together, over the stand-in, in this process."""

import json

import openai
import pytest

from tests.openai_frontend.models.test_mistral import checkpoint as mistral_checkpoint
from tests.support.server import NAME, serve
from tests.support.trtllm_standin.activate import PROFILES, standin


@pytest.fixture(scope="module", params=PROFILES)
def server(request, tmp_path_factory):
    """A checkpoint in Mistral's own format, with no reasoning, which the toy model would never end."""
    folder = mistral_checkpoint(tmp_path_factory.mktemp("mistral"), version=7)
    with (
        standin(request.param, step_ms=0.1) as library,
        serve(folder, "--engine", "tensorrt-llm", "--served-model-name", NAME) as server,
    ):
        server.worker = library._standin.worker.RECENT[-1]
        yield server


def chat(server, content, **fields):
    messages = [{"role": "user", "content": content}]
    return server.openai.chat.completions.create(model=NAME, messages=messages, **fields)


def test_mistrals_format_answers_in_a_schema(server):
    schema = {"type": "object", "properties": {"wet": {"const": True}}, "required": ["wet"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema}}
    (choice,) = chat(server, "Rain?", response_format=wanted, max_tokens=200).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"wet": True}, "stop")
    assert server.worker.args.checkpoint_format == "mistral"


def test_a_late_refusal_of_a_long_prompt_is_a_400_and_corrects_the_context(server):
    server.worker.max_length = 300
    with pytest.raises(openai.BadRequestError, match="300") as refusal:
        chat(server, "1" * 400, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    (model,) = server.openai.models.list()
    assert model.max_model_len == 300
