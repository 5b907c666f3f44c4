"""Asking a newly started engine for what its options do not tell. Everything here blocks."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

from engine.errors import EngineError, EngineUnavailable
from engine.protocol import Constraint, Request, Sampling
from engine.trtllm.library import Library
from engine.trtllm.llm_thread import LlmThread
from engine.trtllm.options import LlmOptions
from engine.trtllm.stats import StatsPoller

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_PROMPT = [0]
_STATS_READS = 20  # The statistics of a step may come after its tokens.
_STATS_PAUSE = 0.1  # seconds
_GRAMMAR_TEXT = "Grammar check 42"


def warm_up(thread: LlmThread) -> None:
    """Generate two tokens. That shows that the engine works, and makes it send its first statistics."""
    sampling = Sampling(max_tokens=2, temperature=0.0)
    thread.try_request(Request(_PROMPT, sampling)).result()


def real_context_length(options: LlmOptions, library: Library, stats: StatsPoller) -> int:
    """When one whole sequence does not fit its KV cache, the worker shortens the context and only logs it."""
    if options.limits.enable_iter_perf_stats:
        for _ in range(_STATS_READS):
            stats.read()
            if stats.rank_capacity_tokens:
                break
            time.sleep(_STATS_PAUSE)

    capacity = stats.rank_capacity_tokens * options.limits.context_parallel_size
    if not capacity or capacity >= options.context_length or _drops_old_tokens(options, library):
        return options.context_length
    logger.warning(
        "The KV cache holds %d tokens, so the context is that long, and not %d. For more, raise "
        "--kv-cache-free-gpu-memory-fraction or --tensor-parallel-size, or set kv_cache_config.dtype to fp8.",
        capacity,
        options.context_length,
    )
    return capacity


def _drops_old_tokens(options: LlmOptions, library: Library) -> bool:
    """Whether the cache keeps only a window of each sequence, which can then be longer than the cache."""
    kv_cache_config = options.limits.kv_cache_config or {}
    if kv_cache_config.get("max_attention_window"):
        return True
    # Release 1.2 keeps every token unless it is given a window. Later ones may take the model's own.
    return options.checkpoint.has_sliding_window and not library.is_1_2


def grammars_use(tokenizer: PreTrainedTokenizerBase, thread: LlmThread) -> bool:
    """Whether the engine's grammars read token ids as `tokenizer` does.

    Some releases give their grammars the checkpoint's own tokenizer, whichever one the constructor got.
    """
    # No token is shorter than a byte, so there is room for the text and for EOS.
    sampling = Sampling(max_tokens=len(_GRAMMAR_TEXT) + 1, temperature=0.0)
    request = Request(_PROMPT, sampling, Constraint("regex", _GRAMMAR_TEXT))
    try:
        steps = thread.try_request(request).result()
    except EngineUnavailable:
        raise
    except EngineError as error:
        logger.warning("TensorRT-LLM failed a request with a simple regex: %s", error)
        return False
    token_ids = [token for step in steps for token in step.token_ids]
    text = tokenizer.decode(token_ids, skip_special_tokens=True)
    return steps[-1].finish == "stop" and str(text).strip() == _GRAMMAR_TEXT
