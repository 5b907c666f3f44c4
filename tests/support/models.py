"""The real models that tests use."""

from functools import cache

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@cache
def model_folder(name, weights=True):
    patterns = ["*.json", "*.jinja", "*.txt", "*.model"] + ["*.safetensors"] * weights
    return snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*"])


@cache
def hf_tokenizer(name=SMOL):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_folder(name, weights=False))
