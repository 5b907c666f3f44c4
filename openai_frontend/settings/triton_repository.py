"""Reads a Triton model repository of LLM API or vLLM models into the entries of our own models."""

import re
from dataclasses import replace
from pathlib import Path

from openai_frontend.errors import StartupError
from openai_frontend.settings.document import read_document, read_text
from openai_frontend.settings.entry import Entry, suggestion
from openai_frontend.settings.other_servers import in_our_words

_BACKEND_FILES = {"tensorrtllm": "model.yaml", "llmapi": "model.yaml", "vllm": "model.json"}

# Engine options that are settings of ours, so that they work on every engine.
_SHARED = {
    name: name
    for name in (
        "model",
        "tokenizer",
        "revision",
        "trust_remote_code",
        "dtype",
        "tensor_parallel_size",
        "pipeline_parallel_size",
    )
}
_LLM_API = _SHARED | {
    "max_seq_len": "max_model_len",
    "max_batch_size": "max_batch_size",
    "max_num_tokens": "max_num_tokens",
    "moe_expert_parallel_size": "moe_expert_parallel_size",
}
_VLLM = _SHARED | {
    "max_model_len": "max_model_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "gpu_memory_utilization": "kv_cache_free_gpu_memory_fraction",
    "kv_cache_memory_bytes": "kv_cache_memory_bytes",
    "override_generation_config": "defaults",
    "served_model_name": "served_model_name",
    "task": "task",
}
# These tune or log vLLM's own machinery, and do not change what a model answers.
_VLLM_ONLY = (
    "block_size",
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_log_requests",
    "enable_lora",
    "enable_prefix_caching",
    "enforce_eager",
    "max_cpu_loras",
    "max_lora_rank",
    "max_loras",
    "max_seq_len_to_capture",
    "swap_space",
)


def read_repository(folder: Path, backend: Entry | None) -> list[dict[str, Entry]]:
    files = ["model.yaml", "model.json"]
    if backend is not None and backend.value is not None:
        if backend.text() not in _BACKEND_FILES:
            raise backend.mistake(f"{backend.value!r} is not one of {', '.join(_BACKEND_FILES)}.")
        files.sort(key=lambda name: name != _BACKEND_FILES[backend.text()])
    try:
        members = _folders(folder)
        if not members:
            raise StartupError(f"{folder}: holds no models. Expected NAME/1/model.yaml or NAME/1/model.json.")
        return [_read_model(member, files) for member in members]
    except OSError as error:
        raise StartupError(f"{error.filename}: cannot be read: {error.strerror}.") from None


def _folders(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if path.is_dir() and not path.name.startswith((".", "__")) and path.name != "lost+found"
    )


def _read_model(folder: Path, files: list[str]) -> dict[str, Entry]:
    config_path = folder / "config.pbtxt"
    config = re.sub(r"(?m)#.*$", "", read_text(config_path)) if config_path.exists() else ""
    version = _version(folder, config)
    path = next((version / name for name in files if (version / name).exists()), None)
    if path is None:
        raise StartupError(
            f"{version}: has no model.yaml or model.json, so it is not an LLM API or vLLM model. Serve its "
            "checkpoint or engine folder as MODEL, or leave it in Triton and use --engine triton."
        )
    document = read_document(path)
    options = {key: entry for key, entry in document.mapping().items() if entry.value is not None}
    if "model" not in options:
        raise document.mistake("needs `model`: a Hugging Face id or a folder.")
    for key, entry in options.items():
        if isinstance(entry.value, str) and re.fullmatch(r"\$\{\w+\}", entry.value):
            raise entry.mistake(f"is still the template's placeholder. Fill in {key}.")
    entries = _from_vllm(options) if path.suffix == ".json" else _from_llm_api(options, document)

    place = Entry(None, str(folder))
    aliases = entries["served_model_name"].plain() if "served_model_name" in entries else []
    names = [folder.name, *(aliases if isinstance(aliases, list) else [aliases])]
    entries["served_model_name"] = place.holding(list(dict.fromkeys(map(str, names))))
    if devices := re.search(r'"GPU_DEVICE_IDS"[^}]*?string_value\s*:\s*"([^"]+)"', config):
        entries["devices"] = Entry(devices[1], f"{config_path}: GPU_DEVICE_IDS")
    elif devices := re.search(r"\bgpus\s*:\s*\[([\d\s,]+)\]", config):
        entries["devices"] = Entry(devices[1].strip(), f"{config_path}: gpus")
    if path.suffix == ".json":
        has_adapters = "enable_lora" in options and options["enable_lora"].text().lower() == "true"
    else:
        has_adapters = (version / "multi_lora.json").exists()
    if has_adapters:
        adapters = read_document(version / "multi_lora.json")
        entries["lora_modules"] = replace(adapters, value=adapters.mapping())
        entries["triton_lora_names"] = place.holding(True)
    return entries


def _version(folder: Path, config: str) -> Path:
    """The highest version that the model's policy allows."""
    versions = {
        int(path.name): path for path in _folders(folder) if re.fullmatch(r"0|[1-9][0-9]*", path.name)
    }
    if policy := re.search(r"\bspecific\s*:?\s*\{([^}]*)\}", config):
        allowed = set(map(int, re.findall(r"\d+", policy[1])))
        versions = {number: path for number, path in versions.items() if number in allowed}
    if not versions:
        raise StartupError(
            f"{folder}: has no version folder{' that version_policy allows' if policy else ''}. "
            "A repository holds NAME/1/model.yaml or NAME/1/model.json."
        )
    return versions[max(versions)]


def _from_llm_api(options: dict[str, Entry], document: Entry) -> dict[str, Entry]:
    entries = {_LLM_API[key]: entry for key, entry in options.items() if key in _LLM_API}
    # triton_config sets Triton's own batching and streaming, which have no part here.
    rest = {key: entry for key, entry in options.items() if key not in (*_LLM_API, "triton_config")}
    if "backend" in rest and rest["backend"].text().lower() == "pytorch":
        del rest["backend"]
    if rest:
        entries["llm_options"] = replace(document, value=rest)
    return entries


def _from_vllm(options: dict[str, Entry]) -> dict[str, Entry]:
    entries = {}
    for written, entry in options.items():
        key = written.replace("-", "_")
        if key in _VLLM:
            entries[_VLLM[key]] = in_our_words(key, entry) or entry
        elif key not in _VLLM_ONLY and entry.value != "auto":
            hint = suggestion(key, (*_VLLM, *_VLLM_ONLY), cutoff=0.85)
            raise entry.mistake("is a vLLM option that cannot be honoured here." + (hint or " Remove it."))
    return entries
