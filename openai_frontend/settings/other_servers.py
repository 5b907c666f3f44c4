"""What becomes of the flags of Triton's frontend and trtllm-serve that have no twin here."""

from openai_frontend.settings.entry import Entry

LOG_FLAGS = ("--uvicorn-log-level", "--tritonserver-log-verbose-level")

_LOG_LEVELS = {"trace": "debug", "verbose": "debug", "critical": "error", "internal_error": "error"}

# trtllm-serve's flags and YAML keys that go straight to TensorRT-LLM's LLM class.
_ENGINE_OPTIONS = {
    "attn_backend",
    "context_parallel_size",
    "disable_overlap_scheduler",
    "enable_attention_dp",
    "enable_chunked_prefill",
    "enable_iter_perf_stats",
    "enable_lora",
    "fail_fast_on_attention_window_too_large",
    "gpus_per_node",
    "guided_decoding_backend",
    "moe_cluster_parallel_size",
    "moe_tensor_parallel_size",
    "print_iter_log",
}
_IN_OPTIONS_FILE = "Set {} in the YAML file of --extra-llm-api-options."
_NO_DISAGGREGATION = "Disaggregated serving is not supported."
_ADVICE = {
    "cluster_size": _IN_OPTIONS_FILE.format("moe_cluster_parallel_size"),
    "cp_size": _IN_OPTIONS_FILE.format("context_parallel_size"),
    "kv_cache_dtype": _IN_OPTIONS_FILE.format("kv_cache_config.dtype"),
    "hf_revision": "Use --revision.",
    "max_beam_width": "Beam search is not supported. Leave it out.",
    "num_postprocess_workers": "The server detokenizes by itself. Leave it out.",
    "otlp_traces_endpoint": "Set OTEL_EXPORTER_OTLP_ENDPOINT in the environment.",
    "media_io_kwargs": "Images, audio and video are not supported.",
    "metadata_server_config_file": _NO_DISAGGREGATION,
    "server_role": _NO_DISAGGREGATION,
    "disagg_cluster_uri": _NO_DISAGGREGATION,
    "enable_auto_tool_choice": "Tool calls are always on. Leave it out.",
    "gpu_memory_utilization": "Use --kv-cache-free-gpu-memory-fraction, a share of what the weights leave.",
    "max_tool_call_parse_bytes": "Parsing takes linear time and needs no limit. Leave it out.",
}


def is_engine_option(name: str) -> bool:
    return name in _ENGINE_OPTIONS or (name.endswith("_config") and name != "override_generation_config")


def advice(name: str) -> str | None:
    """What to do instead of another server's flag, given as a key such as `cp_size`."""
    return _ADVICE.get(name) or (_IN_OPTIONS_FILE.format(name) if is_engine_option(name) else None)


def log_level(flag: str, word: str) -> Entry:
    """Our log level, for any of the three servers' ways to set one."""
    place = Entry(None, flag)
    if flag != "--tritonserver-log-verbose-level":
        return place.holding(_LOG_LEVELS.get(word, word))
    if not word.isdecimal():
        raise place.mistake(f"expected a whole number, not {word!r}.")
    return place.holding("debug" if word.strip("0") else "info")
