"""The one reader of the engine's statistics. Reading removes them, and unread ones pile up."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger(__name__)

INTERVAL = 0.25  # seconds between reads
# A read ends only after this much silence, so it must be shorter than a step. Zero is an error.
_SILENCE = 0.001


@dataclass(frozen=True, slots=True)
class Snapshot:
    queued: int = 0
    kv_used_tokens: int = 0
    kv_capacity_tokens: int = 0
    prefill_tokens: int = 0  # since the start: it shows that a long prompt is being worked on


class StatsPoller:
    """Both of the library's calls for statistics block, so this reads on a thread of its own."""

    def __init__(self, llm: Any, enabled: bool) -> None:
        self.latest = Snapshot(kv_capacity_tokens=_capacity(llm))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._poll, args=(llm,), name="trtllm-stats", daemon=True)
        if enabled:
            self._thread.start()

    def stop(self) -> None:
        """Blocks briefly, so that the engine is not shut down under a read."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(1.0)

    def _poll(self, llm: Any) -> None:
        warned = False
        while not self._stopping.wait(INTERVAL):
            try:
                if steps := llm.get_stats(timeout=_SILENCE):
                    self.latest = _updated(self.latest, steps)
            except Exception as error:  # serving goes on without them
                if not warned:
                    logger.warning("Cannot read TensorRT-LLM's statistics: %r", error)
                warned = True


def _capacity(llm: Any) -> int:
    """Only newer releases tell it before the first step."""
    try:
        return int(llm.get_kv_cache_capacity().get("maxNumTokens", 0))
    except Exception:
        return 0


def _updated(earlier: Snapshot, steps: list[Mapping[str, Any]]) -> Snapshot:
    cache = steps[-1].get("kvCacheStats") or {}
    block = cache.get("tokensPerBlock") or 0
    prefilled = sum((step.get("inflightBatchingStats") or {}).get("numCtxTokens") or 0 for step in steps)
    return Snapshot(
        queued=steps[-1].get("numQueuedRequests") or 0,
        kv_used_tokens=block * (cache.get("usedNumBlocks") or 0),
        kv_capacity_tokens=block * (cache.get("maxNumBlocks") or 0) or earlier.kv_capacity_tokens,
        prefill_tokens=earlier.prefill_tokens + prefilled,
    )
