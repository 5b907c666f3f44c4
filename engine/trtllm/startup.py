"""Building the engine, within a deadline, and saying in one line why that failed."""

from __future__ import annotations

import logging
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import ValidationError

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.protocol import Description, Engine
from engine.threads import in_daemon_thread
from engine.trtllm.adapter import TrtllmEngine
from engine.trtllm.blocking import force_exit_if_stuck
from engine.trtllm.features import detect
from engine.trtllm.library import Library, import_library, require_installed
from engine.trtllm.options import LlmOptions, make_plan, validation_summary
from engine.trtllm.stats import StatsPoller
from engine.trtllm.submission import MAX_LOGPROBS, Submitter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

PROGRESS_INTERVAL = 30.0  # seconds between lines that say start-up goes on
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (GPU )?memory|\bOOM\b", re.IGNORECASE)


def load(config: EngineConfig, tokenizer: PreTrainedTokenizerBase) -> Engine:
    """Blocks until the model is on its GPUs, or raises `StartupError`."""
    require_installed()
    plan = make_plan(config)  # before the import, so that a mistake shows at once
    library, llm = _wait_for(in_daemon_thread(lambda: _construct(plan), "trtllm-startup"), config)
    abilities = detect(library, plan)
    description = Description(
        context_length=plan.context_length,
        vocab_size=config.vocab_size,
        features=abilities.features,
        max_batch_size=plan.max_batch_size,
        max_logprobs=MAX_LOGPROBS,
        max_prompt_tokens=plan.max_prompt_tokens,
        adapters=tuple(config.adapters),
        grammar_backend=plan.limits.guided_decoding_backend or "xgrammar",
    )
    logger.info("TensorRT-LLM %s honours: %s", library.version, ", ".join(sorted(abilities.features)))
    stats = StatsPoller(llm, enabled=plan.limits.enable_iter_perf_stats)
    submitter = Submitter(library, llm, abilities, description, config.adapters, tokenizer.eos_token_id)
    return TrtllmEngine(
        llm, submitter, stats, description, plan.limits.guided_decoding_backend, config.stall_timeout
    )


def _construct(plan: LlmOptions) -> tuple[Library, Any]:
    library = import_library()
    llm_class = library.llm_class(plan.prebuilt)
    logger.info("Starting TensorRT-LLM %s on %s", library.version, plan.options["model"])
    return library, llm_class(**_with_config_objects(library, plan.options))


def _with_config_objects(library: Library, options: dict[str, Any]) -> dict[str, Any]:
    """Some blocks are accepted only as objects, which the library's reader of option files makes."""
    blocks = {name: value for name, value in options.items() if isinstance(value, dict)}
    if not blocks:
        return options
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "options.yaml")
        path.write_text(yaml.safe_dump(blocks), "utf-8")
        return library.read_options({k: v for k, v in options.items() if k not in blocks}, str(path))


def _wait_for(starting: Future[tuple[Library, Any]], config: EngineConfig) -> tuple[Library, Any]:
    began = time.monotonic()
    try:
        while (left := began + config.startup_timeout - time.monotonic()) > 0:
            if wait([starting], min(left, PROGRESS_INTERVAL)).done:
                break
            logger.info("TensorRT-LLM is still starting, after %.0f s", time.monotonic() - began)
    finally:
        abandoned = not starting.done()  # by the deadline or by Ctrl-C
        if abandoned:
            starting.add_done_callback(_discard)
            force_exit_if_stuck(starting)
    if abandoned:
        raise StartupError(
            f"TensorRT-LLM did not start within {config.startup_timeout:g} s. Raise --engine-startup-timeout "
            "for a large model; under Slurm or mpirun, put trtllm-llmapi-launch before the command."
        )
    try:
        return starting.result()
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(_explain(error)) from error


def _discard(starting: Future[tuple[Library, Any]]) -> None:
    if starting.exception() is None:
        starting.result()[1].shutdown()


def _explain(error: BaseException) -> str:
    causes = list(_causes(error))
    if any(_OUT_OF_MEMORY.search(f"{type(cause).__name__}: {cause}") for cause in causes):
        return (
            "The GPU ran out of memory while TensorRT-LLM was starting. Lower --max-model-len, "
            "--max-batch-size or --kv-cache-free-gpu-memory-fraction, or raise --tensor-parallel-size."
        )
    if isinstance(error, ValidationError):
        return " ".join(f"TensorRT-LLM refused its options: {validation_summary(error)}.".split())
    # A worker's failure arrives wrapped, and may carry its whole traceback as text.
    lines = [str(cause).strip().splitlines() or [type(cause).__name__] for cause in causes]
    gists = dict.fromkeys(text[-1] if text[0].startswith("Traceback") else text[0] for text in lines)
    return f"TensorRT-LLM did not start: {': '.join(gists)[:500]}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):  # a chain can be a loop
        if error is None:
            return
        yield error
        error = error.__cause__
