"""Choosing and building an engine. Each one's libraries are imported only when it is asked for."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from engine.config import ENGINES, EngineConfig
from engine.errors import missing_extra
from engine.openmp import set_wait_policy
from engine.protocol import Encoder, Engine

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_engine(config: EngineConfig, tokenizer: PreTrainedTokenizerBase) -> Engine:
    """Build a generating engine in this process. Blocks until it is ready, or raises `StartupError`."""
    if config.kind == "embedded":
        if find_spec("torch") is None:
            raise missing_extra("The embedded engine needs PyTorch, which", "embedded")
        set_wait_policy()
    if config.kind == "triton" and find_spec("tritonclient") is None:
        raise missing_extra("The triton engine needs tritonclient, which", "triton")
    engine: Engine = import_module(ENGINES[config.kind].module).load(config, tokenizer)
    return engine


def load_encoder(config: EngineConfig) -> Encoder:
    """Build an embedding or reranking model in this process. Blocks, like `load_engine`."""
    if find_spec("torch") is None:
        raise missing_extra("Embedding and reranking models need PyTorch, which", "embedded")
    set_wait_policy()
    encoder: Encoder = import_module("engine.encoder").load(config)
    return encoder
