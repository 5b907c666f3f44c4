"""Texts, and pairs of texts, as an embedding or reranking model reads them."""

from __future__ import annotations

import copy
import threading
from typing import Any

from engine.protocol import EncoderInput


class InputTokenizer:
    def __init__(self, hf: Any) -> None:
        # transformers keeps truncation as state in the tokenizer, so this one is a copy, under a lock.
        self._hf = copy.deepcopy(hf)
        self._lock = threading.Lock()

    def tokenize(self, texts: list[str], limit: int | None) -> EncoderInput:
        """One text or a pair. To fit `limit`, the longer text is cut first, as in sentence-transformers."""
        batches = [[text] for text in texts]  # The call for batches releases the GIL.
        with self._lock:
            encoded = self._hf(*batches, truncation=limit is not None, max_length=limit, verbose=False)
        type_ids = None
        if "token_type_ids" in encoded:
            type_ids = encoded["token_type_ids"][0]
        return EncoderInput(encoded["input_ids"][0], type_ids)
