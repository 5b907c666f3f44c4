"""Texts, and pairs of texts, as an embedding or reranking model reads them."""

from __future__ import annotations

import copy
import threading
from typing import Any

from engine.protocol import EncoderInput


class InputTokenizer:
    def __init__(self, hf: Any) -> None:
        # transformers keeps truncation as state in the tokenizer, so threads take turns at a copy.
        self._hf = copy.deepcopy(hf)
        self._lock = threading.Lock()

    def tokenize(self, texts: list[str], limit: int | None) -> EncoderInput:
        """One text or a pair. To fit `limit`, the longer text is cut first, as in sentence-transformers."""
        batches = [[text] for text in texts]  # The call for batches releases the GIL.
        with self._lock:
            encoded = self._hf(*batches, truncation=limit is not None, max_length=limit, verbose=False)
        types = encoded.get("token_type_ids")
        return EncoderInput(encoded["input_ids"][0], types[0] if types else None)
