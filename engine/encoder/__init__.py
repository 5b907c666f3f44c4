"""Embedding and reranking models, run through transformers with sentence-transformers' results."""

from __future__ import annotations

from engine.config import EngineConfig
from engine.encoder.batching import BatchingEncoder
from engine.protocol import Encoder

# A batch is the longest that a small request waits for each request ahead of it.
CPU_BATCH_TOKENS = 2048
GPU_BATCH_TOKENS = 16384


def load(config: EngineConfig) -> Encoder:
    from engine.encoder.network import load_network

    network = load_network(config)
    budget = config.max_num_tokens or (CPU_BATCH_TOKENS if network.device.type == "cpu" else GPU_BATCH_TOKENS)
    return BatchingEncoder(network.run, network.description, budget, config.max_batch_size or budget)
