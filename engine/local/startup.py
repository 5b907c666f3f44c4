"""From a configuration to a worker: load the model, choose and check its runner, and size the KV cache."""

from __future__ import annotations

import gc
import logging
import os
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.local.attention import CacheShape
from engine.local.blocks import BLOCK_TOKENS, Blocks, blocks_for
from engine.local.cgroups import cgroup_cores
from engine.local.families import choose_path, splits_prompts
from engine.local.fused import FusedRunner
from engine.local.lora import Adapters
from engine.local.memory import free_bytes, in_words, return_freed_memory
from engine.local.packed import PackedRunner
from engine.local.plain import PlainRunner
from engine.local.scheduler import Scheduler, StepLimits
from engine.local.sequence import Chunk, Runner, Sequence
from engine.local.weights import load_model
from engine.local.worker import Worker
from engine.protocol import Description, Feature, Request, Sampling

log = logging.getLogger(__name__)

MAX_BATCH_SIZE = 32
STEP_TOKENS_CPU = 512
STEP_TOKENS_GPU = 4096
SCORED_LOGITS = 2**24  # numbers held at once for prompt logprobs: 64 MiB
USUAL_CACHE_BYTES = 4 * 2**30  # on a CPU, unless one sequence needs more

_TRIAL_PROMPTS = ([11, 5, 23, 8, 17, 3], [7, 29, 13, 19, 4, 26])


def start(config: EngineConfig) -> Worker:
    cores = min(cgroup_cores(Path("/")), default=None)
    if cores and cores < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores)  # more threads would spend the quota on waiting for each other
    try:
        with torch.inference_mode():
            return _start(config)
    except StartupError:
        raise
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), "")[:300]
        if isinstance(error, MemoryError) or "memory" in reason.lower():
            advice = "Free some memory, or lower --kv-cache-memory-bytes."
        elif "trust_remote_code" in str(error):
            advice = "If you trust its code, pass --trust-remote-code."
        else:
            advice = "Check that its files are whole and that this version of transformers supports it."
        message = f"Cannot load the model in {config.model} ({type(error).__name__}: {reason}). {advice}"
        raise StartupError(message) from error


def _start(config: EngineConfig) -> Worker:
    runner, shape, vocab_size = _checked_runner(config)
    max_batch_size = config.max_batch_size or MAX_BATCH_SIZE
    return_freed_memory()
    blocks = Blocks(count := _block_count(config, shape, max_batch_size), share=runner.batched)
    runner.reserve(count)
    context_length = min(config.context_length, blocks.capacity_tokens)
    if context_length < config.context_length:
        log.warning(
            "The KV cache holds %d tokens, so the context is cut from %d. Raise --kv-cache-memory-bytes.",
            *(context_length, config.context_length),
        )
    log.info(
        "Embedded engine: %s on %s, %s, KV cache of %d tokens",
        *(shape.dtype, shape.device, "batched" if runner.batched else "plain path", blocks.capacity_tokens),
    )
    tokens = config.max_num_tokens or (STEP_TOKENS_CPU if shape.device.type == "cpu" else STEP_TOKENS_GPU)
    limits = StepLimits(max_batch_size, tokens, SCORED_LOGITS // vocab_size, runner.splits_prompts)
    features = frozenset(get_args(Feature))
    description = Description(
        context_length, vocab_size, features, max_batch_size, adapters=tuple(config.adapters)
    )
    return Worker(description, Scheduler(blocks, limits), runner)


def _checked_runner(config: EngineConfig) -> tuple[Runner, CacheShape, int]:
    """The fastest runner that agrees with the model's own forward pass, and the width of its logits."""
    model = load_model(config)
    shape = _cache_shape(model)
    rows = [model(torch.tensor([ids], device=model.device), use_cache=False).logits for ids in _TRIAL_PROMPTS]
    expected = torch.cat(rows).float().cpu()
    vocab_size = expected.shape[-1]
    if (path := choose_path(model, config.context_length)) != "plain":
        adapters = Adapters(config.adapters, model)
        try:
            runner = (FusedRunner if path == "fused" else PackedRunner)(model, shape, adapters)
        except (AttributeError, TypeError) as error:
            log.warning("The model's layers are not laid out as expected: %s", error)
        else:
            if _agrees(runner, expected, shape.dtype):
                return runner, shape, vocab_size
            del runner
        log.warning("The batched path does not reproduce this model, so it takes the slower plain path")
        del model, adapters
        gc.collect()
        return_freed_memory()
        model = load_model(config)
    adapters = Adapters(config.adapters, model)
    plain = PlainRunner(model, adapters, SCORED_LOGITS // vocab_size, splits_prompts=splits_prompts(model))
    if not _agrees(plain, expected, shape.dtype):
        log.warning("The model's own cache does not reproduce it, so each token computes the whole sequence")
        plain.caches = plain.splits_prompts = False
        if not _agrees(plain, expected, shape.dtype):
            raise StartupError(
                f"The embedded engine cannot run a {type(model).__name__}. Use another engine."
            )
    return plain, shape, vocab_size


def _agrees(runner: Runner, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two interleaved sequences, prefilled and then decoded, get the expected logits."""
    sequences = [Sequence(Request(ids, Sampling(max_tokens=1))) for ids in _TRIAL_PROMPTS]
    for block, sequence in enumerate(sequences):
        sequence.blocks = [block]
    runner.reserve(len(sequences))
    steps = []
    try:
        for start, end in ((0, 4), (4, 5), (5, 6)):
            logits = runner.run([Chunk(sequence, start, end, end - start) for sequence in sequences])
            steps.append(torch.stack([torch.cat(list(slabs)) for slabs in logits]))
        error = (torch.cat(steps, dim=1) - expected).norm() / expected.norm()
    except Exception as failure:
        log.warning("A trial of the model failed: %s: %s", type(failure).__name__, failure)
        return False
    return bool(error < (1e-3 if dtype == torch.float32 else 0.15))


def _cache_shape(model: Any) -> CacheShape:
    """Exact for the batched path. For other architectures it is an estimate, and seldom a low one."""
    config = model.config.get_text_config()

    def number(name: str) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) else 0

    heads = number("num_attention_heads") or 1
    head_size = number("head_dim") or number("hidden_size") // heads or 128
    key_heads = number("num_key_value_heads") or heads
    return CacheShape(
        number("num_hidden_layers") or 1, heads, key_heads, head_size, model.dtype, model.device
    )


def _block_count(config: EngineConfig, shape: CacheShape, max_batch_size: int) -> int:
    block_bytes, free = shape.token_bytes * BLOCK_TOKENS, free_bytes(shape.device)
    budget = config.kv_cache_memory_bytes
    if budget is None:
        sequence_bytes = blocks_for(config.context_length) * block_bytes
        usual = max(USUAL_CACHE_BYTES, sequence_bytes) if shape.device.type == "cpu" else free
        budget = min(free // 2, usual, max_batch_size * sequence_bytes)
        if budget < block_bytes:
            raise StartupError("No memory is left for the KV cache. Free some, or use a smaller model.")
    elif budget > free:
        raise StartupError(
            f"--kv-cache-memory-bytes asks for {in_words(budget)}, and {in_words(free)} is free. Lower it."
        )
    elif budget < block_bytes:
        raise StartupError(
            f"--kv-cache-memory-bytes is too small for this model. Give at least {block_bytes}."
        )
    return budget // block_bytes
