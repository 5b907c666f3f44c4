"""Embeddings and reranking. Start at `dialect`."""
