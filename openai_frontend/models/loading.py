"""From a model's settings to a served model. Everything here blocks."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.config import EngineConfig, EngineKind, Task
from engine.load import load_encoder, load_engine
from openai_frontend.errors import StartupError
from openai_frontend.models.admission import Admission
from openai_frontend.models.encoder_inputs import InputTokenizer
from openai_frontend.models.files import model_folder
from openai_frontend.models.metadata import Metadata, read_metadata
from openai_frontend.models.reply_cache import ReplyCache
from openai_frontend.models.served import EncodingModel, GeneratingModel, ServedModel
from openai_frontend.models.template import ChatTemplate, template_source
from openai_frontend.models.text import Tokenizer
from openai_frontend.settings.model import ModelSettings
from tool_parsers import choose_syntax

logger = logging.getLogger(__name__)

ENCODER_CAPACITY = 16  # requests at once; the encoder batches within and across them


@dataclass(frozen=True)
class ModelFiles:
    """A model whose files are at hand and whose engine is chosen, but not yet built."""

    settings: ModelSettings
    metadata: Metadata
    tokenizer: Tokenizer
    config: EngineConfig

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokenizer's end of turn, then the model's own."""
        ends = (self.tokenizer.eos_token_id, *self.metadata.eos_token_ids)
        return tuple(dict.fromkeys(token for token in ends if token is not None and token >= 0))


def plan_model(settings: ModelSettings) -> ModelFiles:
    folder, tokenizer_folder = _folders(settings)
    metadata = read_metadata(folder, settings.defaults)
    task = metadata.task if settings.task == "auto" else settings.task
    kind = _choose_engine(settings, task)
    tokenizer = Tokenizer.load(
        str(tokenizer_folder),
        trust_remote_code=settings.trust_remote_code,
        cache_bytes=settings.prompt_cache_bytes,
    )
    remote_name = settings.triton_model or (settings.model if settings.tokenizer else "")
    config = EngineConfig(
        kind=kind,
        model=remote_name if kind == "triton" else str(folder),
        context_length=_context_length(settings, metadata, kind),
        vocab_size=_vocab_size(metadata, tokenizer, kind),
        task=task,
        tokenizer=str(tokenizer_folder) if settings.tokenizer else None,
        adapters={
            name: source if kind == "replay" else str(model_folder(source, weights=True))
            for name, source in settings.lora_modules.items()
        },
        devices=settings.devices or None,
        stall_timeout=settings.engine_stall_timeout,
        startup_timeout=settings.engine_startup_timeout,
        **{name: getattr(settings, name) for name in PASSED_THROUGH},
    )
    return ModelFiles(settings, metadata, tokenizer, config)


PASSED_THROUGH = (
    "trust_remote_code",
    "dtype",
    "max_batch_size",
    "max_num_tokens",
    "device",
    "kv_cache_memory_bytes",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "moe_expert_parallel_size",
    "kv_cache_free_gpu_memory_fraction",
    "extra_llm_api_options",
    "llm_options",
    "replay_file",
    "replay_step_ms",
    "triton_url",
)


def has_weights(settings: ModelSettings) -> bool:
    return settings.engine not in ("replay", "triton")


def load_model(settings: ModelSettings, *, in_child: bool = False) -> ServedModel:
    plan = plan_model(settings)
    logger.info("Loading %s on the %s engine", settings.names[0], plan.config.kind)
    common: dict[str, Any] = {
        "settings": settings,
        "metadata": plan.metadata,
        "task": plan.config.task,
        "engine_kind": plan.config.kind,
        "tokenizer": plan.tokenizer,
    }
    if plan.config.task == "generate":
        return _load_generating(plan, common, in_child)
    if in_child:
        from engine.child import load_encoder_in_child
    encoder = load_encoder_in_child(plan.config) if in_child else load_encoder(plan.config)
    inputs = InputTokenizer(plan.tokenizer.hf)
    return EncodingModel(
        engine=encoder, inputs=inputs, admission=_admission(settings, ENCODER_CAPACITY), **common
    )


def _load_generating(plan: ModelFiles, common: dict[str, Any], in_child: bool) -> GeneratingModel:
    settings, tokenizer = plan.settings, plan.tokenizer
    source = template_source(tokenizer, settings.chat_template)
    try:
        syntax = choose_syntax(
            source, tokenizer.added_tokens, settings.tool_call_parser, settings.reasoning_parser
        )
    except ValueError as error:
        raise StartupError(f"--tool-call-parser: {error}") from error
    template = None if source is None else ChatTemplate(source, tokenizer, syntax)
    logger.info("%s: %s", settings.names[0], syntax if template else "no chat template, so completions only")

    if in_child:
        from engine.child import load_engine_in_child
    engine = (load_engine_in_child if in_child else load_engine)(plan.config, tokenizer.hf)
    if (
        ignored := plan.metadata.defaults.keys()
        - engine.description.features
        - {"temperature", "max_new_tokens"}
    ):
        logger.warning(
            "%s: this engine cannot apply the default %s", settings.names[0], ", ".join(sorted(ignored))
        )
    return GeneratingModel(
        engine=engine,
        admission=_admission(settings, engine.description.max_batch_size),
        template=template,
        syntax=syntax,
        eos_token_ids=plan.eos_token_ids,
        replies=ReplyCache(settings.response_cache_bytes) if settings.response_cache_bytes else None,
        **common,
    )


def _folders(settings: ModelSettings) -> tuple[Path, Path]:
    """Where the model's files are, and where its tokenizer's are."""
    source, code = settings.model, settings.trust_remote_code
    if settings.engine == "triton" and settings.tokenizer:
        source = settings.tokenizer  # MODEL then names the remote model.
    folder = model_folder(source, revision=settings.revision, weights=has_weights(settings), code=code)
    if has_weights(settings) and not (folder / "config.json").is_file():
        raise StartupError(f"{source} has no config.json. Give a model in transformers' format.")
    if settings.tokenizer in (None, source):
        return folder, folder
    return folder, model_folder(str(settings.tokenizer), weights=False, code=code)


def _choose_engine(settings: ModelSettings, task: Task) -> EngineKind:
    if task != "generate":
        if settings.engine not in ("auto", "embedded"):
            raise StartupError(f"{settings.model} is a model to {task} with, which needs --engine embedded.")
        return "embedded"
    if settings.engine != "auto":
        return settings.engine
    from engine.trtllm import unusable_reason

    reason = unusable_reason()
    logger.info(
        "Engine: %s", f"embedded, because {reason}" if reason else "TensorRT-LLM, which has a GPU here"
    )
    return "embedded" if reason else "tensorrt-llm"


def _context_length(settings: ModelSettings, metadata: Metadata, kind: EngineKind) -> int:
    own, wanted = metadata.context_length, settings.max_model_len
    if own and wanted and wanted > own and kind != "replay":
        raise StartupError(f"--max-model-len {wanted} is more than this model's {own} tokens. Lower it.")
    if length := wanted or own:
        return length
    raise StartupError(f"{settings.model} does not state its context length. Give it with --max-model-len.")


def _vocab_size(metadata: Metadata, tokenizer: Tokenizer, kind: EngineKind) -> int:
    if kind == "replay":  # It has no weights, so the tokenizer need not match the model.
        return max(metadata.vocab_size or 0, tokenizer.size)
    return metadata.vocab_size or tokenizer.size


def _admission(settings: ModelSettings, capacity: int) -> Admission:
    return Admission(
        settings.max_concurrent_requests or capacity, settings.max_queued_requests, settings.queue_timeout
    )
