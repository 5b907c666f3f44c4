"""Which model is chosen, and what is said when none can be."""

import pytest

from engine.errors import StartupError
from engine.remote_triton.address import Address


async def test_the_only_suitable_model_is_chosen(start, connect):
    standin = start("tokens")  # beside its preprocessing and postprocessing models
    assert not connect(standin.url).description.text_level


async def test_tensors_decide_and_not_the_name(start, connect):
    standin = start("llmapi")
    assert connect(standin.url, "tensorrt_llm").description.text_level


@pytest.mark.parametrize(
    ("kind", "options", "model", "complaint"),
    [
        (
            "ensemble",
            {},
            "",
            r"several language models: ensemble, tensorrt_llm \(token-level.*--triton-model",
        ),
        ("vllm", {}, "nope", "no model nope. Its ready models are: vllm_model.*--triton-model"),
        ("tokens", {}, "preprocessing", "its inputs are: QUERY"),
        ("vllm", {"without": ["text_output"]}, "", "no language model.*vllm_model.*--triton-model"),
        ("vllm", {"without": ["exclude_input_in_output"]}, "vllm_model", "repeats the prompt"),
        ("ensemble", {"without": ["exclude_input_in_output"], "decoupled": False}, "ensemble", "repeats"),
    ],
)
async def test_a_wrong_choice_is_one_line(start, connect, kind, options, model, complaint):
    with pytest.raises(StartupError, match=complaint) as failure:
        connect(start(kind, **options).url, model)
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [("image", ("BYTES", [1], True), "requires inputs.*image"), ("stream", ("FP32", [1], False), "'stream'")],
)
async def test_a_model_that_would_fail_every_request_is_refused(start, connect, name, tensor, complaint):
    standin = start("vllm")
    standin.models["vllm_model"].inputs[name] = tensor
    with pytest.raises(StartupError, match=complaint):
        connect(standin.url, "vllm_model")


async def test_adapters_are_refused(start, connect):
    with pytest.raises(StartupError, match="--lora-modules"):
        connect(start("vllm").url, adapters={"a": "b"})


@pytest.mark.parametrize(
    "url", [None, "", "127.0.0.1", "http://127.0.0.1:1", "127.0.0.1:0", "127.0.0.1:1/v2"]
)
def test_a_bad_address_names_its_flag(url):
    with pytest.raises(StartupError, match="--triton-url"):
        Address.parse(url)


def test_addresses():
    assert Address.parse("grpcs://triton.example:443/") == Address("triton.example:443", tls=True)
    assert Address.parse("grpc://[::1]:1") == Address.parse("[::1]:1") == Address("[::1]:1", tls=False)
