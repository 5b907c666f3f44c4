"""Embedding and reranking models, run through transformers with sentence-transformers' results."""

from __future__ import annotations

from engine.config import EngineConfig
from engine.encoder.batching import BatchingEncoder
from engine.protocol import Encoder

# The default size of a batch. A small request waits for at most one batch of each request ahead of it.
CPU_BATCH_TOKENS = 2048
GPU_BATCH_TOKENS = 16384


def load(config: EngineConfig) -> Encoder:
    from engine.encoder.network import load_network

    network = load_network(config)
    default_tokens = CPU_BATCH_TOKENS if network.device.type == "cpu" else GPU_BATCH_TOKENS
    max_tokens = config.max_num_tokens or default_tokens
    max_rows = config.max_batch_size or max_tokens
    return BatchingEncoder(network.run, network.description, max_tokens, max_rows)
