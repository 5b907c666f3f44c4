"""Everything needed to build an engine, as plain, picklable data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

EngineKind = Literal["tensorrt-llm", "embedded", "replay", "triton"]
Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True, slots=True)
class EngineConfig:
    kind: EngineKind
    model: str  # a local folder that holds the model's files; for `triton`, the remote name, or "" to find it
    context_length: int  # worked out by the caller; an engine may describe a shorter one
    vocab_size: int
    task: Task = "generate"
    tokenizer: str | None = None  # a local folder, when it is not the model's
    trust_remote_code: bool = False
    dtype: str = "auto"
    max_batch_size: int | None = None
    max_num_tokens: int | None = None  # the token budget of one step
    adapters: Mapping[str, str] = field(default_factory=dict)  # name -> local PEFT folder
    devices: tuple[int, ...] | None = None  # GPU indexes; takes effect in a child process only

    # embedded
    device: str = "auto"  # a torch device
    kv_cache_memory_bytes: int | None = None

    # tensorrt-llm
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    kv_cache_free_gpu_memory_fraction: float | None = None
    extra_llm_api_options: str | None = None  # the path of trtllm-serve's options YAML
    llm_options: Mapping[str, Any] = field(default_factory=dict)  # from a Triton model.yaml; the file wins
    stall_timeout: float = 300.0  # seconds without progress on live requests before the engine counts as dead
    startup_timeout: float = 3600.0

    # replay
    replay_file: str | None = None
    replay_step_ms: float = 0.0

    # triton
    triton_url: str | None = None
