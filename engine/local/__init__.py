"""The embedded engine: our own scheduler and sampler over a transformers model, on a CPU or a GPU.

Read `worker` (one step), then `scheduler` (what a step computes) and `runners` (what computes it).
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from engine.config import EngineConfig
from engine.protocol import Engine

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["load"]


def load(config: EngineConfig, tokenizer: PreTrainedTokenizerBase) -> Engine:
    """Load the model and start its thread. Blocks until it is ready, or raises `StartupError`."""
    from engine.local.engine import EmbeddedEngine
    from engine.local.startup import start

    return EmbeddedEngine(partial(start, config), tokenizer)
