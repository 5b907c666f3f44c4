"""From settings to what Ray is asked for, and the settings that cannot work there."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import re
from dataclasses import dataclass, replace
from typing import Any

from engine.trtllm.options_file import read_options_file
from openai_frontend.errors import StartupError
from openai_frontend.settings import Settings
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.server import HttpSettings

logger = logging.getLogger(__name__)

LARGEST_BATCH = 4096  # No engine's default is more. The router learns the true figure from each replica.
SPARE_REQUESTS = 64  # Ray lets these past a full queue, so that the replica's own fair queue refuses them.
TARGET_LOAD = 0.75  # the part of its capacity at which autoscaling holds a replica
PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
# Under `serve deploy` the listener is Ray's, and these are the keys of its `http_options`.
HTTP_OPTIONS = {
    "host": "host",
    "port": "port",
    "root_path": "root_path",
    "ssl_certfile": "ssl_certfile",
    "ssl_keyfile": "ssl_keyfile",
    "keep_alive_timeout": "keep_alive_timeout_s",
}


@dataclass(frozen=True)
class Placement:
    """One model's deployment."""

    name: str
    settings: Settings  # what each of its replicas runs
    replicas: int
    options: dict[str, Any]  # for `serve.deployment`

    @property
    def gpus(self) -> int:
        return int(self.options["ray_actor_options"]["num_gpus"])


def check_for_command(settings: Settings) -> None:
    _check(settings)
    if settings.ray_address and "://" in settings.ray_address:
        raise StartupError(
            "--ray-address: Ray Client cannot stream. Run this command on a node of the cluster, "
            "with `auto` or the head's HOST:PORT."
        )


def check_for_serve_deploy(settings: Settings) -> None:
    _check(settings)
    for name, theirs in HTTP_OPTIONS.items():
        if getattr(settings, name) != getattr(HttpSettings(), name):
            raise StartupError(f"`{name}`: Ray owns the listener here. Set `http_options.{theirs}` instead.")
    if settings.metrics_port is not None:
        raise StartupError("`metrics_port`: Ray owns the listener here. Scrape /metrics on its port.")
    if settings.ray_address:
        raise StartupError("`ray_address`: the application runs where it is deployed. Remove this key.")


def _check(settings: Settings) -> None:
    if settings.enable_kserve_frontends:
        raise StartupError("--enable-kserve-frontends cannot be used on Ray, which has no KServe ports.")
    if settings.model_control_mode != "none":
        raise StartupError("--model-control-mode explicit cannot be used on Ray, which loads every model.")
    for model in settings.models:
        if model.devices:
            raise StartupError(f"{model.names[0]}: --devices cannot be used on Ray, which assigns the GPUs.")
        if model.max_replicas and _capacity(model) is None:
            raise StartupError(
                f"{model.names[0]}: --max-replicas needs --max-concurrent-requests or --max-batch-size, "
                "to say how many requests fill a replica."
            )


def warn_of_what_is_not_shared(settings: Settings, one_machine: bool) -> None:
    if settings.store_url:
        return
    several = sum(model.max_replicas or model.replicas or 1 for model in settings.models) > 1
    if several and any(key.requests_per_minute or key.tokens_per_minute for key in settings.keys):
        logger.warning("With no --store-url, each replica gives a key its whole rate limit.")
    if several and not one_machine and not settings.disable_store:
        logger.warning(
            "With no --store-url, each machine keeps its own stored responses, so previous_response_id "
            "and /v1/responses/ID fail when a request reaches another one."
        )


def placements(settings: Settings, cluster_has_gpus: bool) -> list[Placement]:
    return [_placement(settings, model, cluster_has_gpus) for model in settings.models]


def _placement(settings: Settings, model: ModelSettings, cluster_has_gpus: bool) -> Placement:
    replicas, capacity = model.replicas or 1, _capacity(model) or LARGEST_BATCH
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0, "num_gpus": _gpus(model, cluster_has_gpus)},
        "max_ongoing_requests": capacity + model.max_queued_requests + SPARE_REQUESTS,
        "max_queued_requests": max(1024, model.max_queued_requests),  # at each ingress
        "graceful_shutdown_timeout_s": settings.shutdown_timeout,
    }
    if model.max_replicas:
        options["autoscaling_config"] = {
            "min_replicas": replicas,
            "max_replicas": model.max_replicas,
            "target_ongoing_requests": capacity * TARGET_LOAD,
        }
    else:
        options["num_replicas"] = replicas
    own = replace(
        settings,
        models=(_with_absolute_paths(model),),
        allowed_origins=(),  # the ingress answers for CORS
        store_path=_absolute(settings.store_path),
    )
    return Placement(_deployment_name(model.names[0]), own, replicas, options)


def _deployment_name(model_name: str) -> str:
    """Readable, free of the characters that Ray reserves, and different for different models."""
    plain = re.sub(r"[^\w.-]", "-", model_name, flags=re.ASCII)[-48:]
    if plain != model_name:
        plain += "-" + hashlib.sha256(model_name.encode()).hexdigest()[:6]
    return f"model-{plain}"


def _engine_options(model: ModelSettings) -> dict[str, Any]:
    """The sizes that TensorRT-LLM will be given: its options file wins over the flags."""
    flags = {
        "tensor_parallel_size": model.tensor_parallel_size,
        "pipeline_parallel_size": model.pipeline_parallel_size,
    }
    options = model.llm_options | {name: size for name, size in flags.items() if size != 1}
    if model.max_batch_size:
        options["max_batch_size"] = model.max_batch_size
    if model.extra_llm_api_options:
        options |= read_options_file(model.extra_llm_api_options)
    return options


def _size(options: dict[str, Any], name: str) -> int:
    text = str(options.get(name) or 1)
    if not text.isdecimal():
        raise StartupError(f"The engine option {name} must be a whole number, not {text!r}.")
    return int(text)


def _capacity(model: ModelSettings) -> int | None:
    """The sequences that one replica runs at once, if the settings say."""
    options = _engine_options(model)
    if model.max_concurrent_requests or not options.get("max_batch_size"):
        return model.max_concurrent_requests
    ranks = _size(options, "tensor_parallel_size") if options.get("enable_attention_dp") else 1
    return _size(options, "max_batch_size") * _size(options, "pipeline_parallel_size") * ranks


def _gpus(model: ModelSettings, cluster_has_gpus: bool) -> int:
    if model.engine in ("replay", "triton"):
        return 0
    if model.engine != "tensorrt-llm" and not (
        cluster_has_gpus if model.device == "auto" else model.device.startswith("cuda")
    ):
        return 0
    options = _engine_options(model)
    return 1 if model.engine == "embedded" else math.prod(_size(options, name) for name in PARALLEL_SIZES)


def _with_absolute_paths(model: ModelSettings) -> ModelSettings:
    """A replica has another working directory."""
    return replace(
        model,
        served_model_name=model.names,
        model=model.model if model.engine == "triton" else _folder_or_id(model.model),
        tokenizer=model.tokenizer and _folder_or_id(model.tokenizer),
        lora_modules={name: _folder_or_id(source) for name, source in model.lora_modules.items()},
        chat_template=_absolute(model.chat_template),
        extra_llm_api_options=_absolute(model.extra_llm_api_options),
        replay_file=_absolute(model.replay_file),
    )


def _folder_or_id(source: str) -> str:
    return os.path.abspath(source) if os.path.exists(source) else source


def _absolute(path: str | None) -> str | None:
    return path and os.path.abspath(path)
