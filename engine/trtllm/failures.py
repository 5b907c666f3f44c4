"""From the library's exceptions to ours: whether the request, or the whole engine, is at fault."""

from __future__ import annotations

import logging
import re
from typing import Any

from engine.errors import EngineError, EngineUnavailable, PromptTooLong, RequestRejected
from engine.protocol import Request
from engine.trtllm.library import Library

logger = logging.getLogger(__name__)

# The worker states its real limit when it refuses a prompt: first as 1.2 words it, then as later releases do.
_CONTEXT_LIMIT = re.compile(r"(?:max_seq_len`? \(|maximum context length is )(\d+)")


class FailureReader:
    """An `EngineUnavailable` from here means that the engine is dead, and its message is the cause."""

    def __init__(self, library: Library, llm: Any, context_parallel_size: int) -> None:
        self._request_error: type[Exception] = library.api.RequestError
        self._fatal_errors = library.fatal_errors()
        self._context_parallel_size = context_parallel_size
        # The call is private, early releases lack it, and in 1.2 it passes although the worker is dead.
        self._check_health = getattr(llm, "_check_health", None)

    def engine_is_healthy(self) -> bool:
        if self._check_health is None:
            return True
        try:
            return bool(self._check_health())
        except Exception:
            logger.exception("TensorRT-LLM's health check raised")
            return False

    def of_submission(self, error: Exception, request: Request) -> EngineError:
        """The meaning of an exception from `generate_async`."""
        if self._is_fatal(error):
            return EngineUnavailable(repr(error))
        if isinstance(error, ValueError | self._request_error):
            too_long = self._prompt_too_long(error, request)
            return too_long or RequestRejected(f"TensorRT-LLM refused the request: {error}")
        if self._check_health is None:
            # A dead worker's own exception, of any type, surfaces here, and nothing else would reveal it.
            return EngineUnavailable(repr(error))
        return _unexpected(error)

    def of_result(self, error: Exception, request: Request) -> EngineError:
        """The meaning of an exception from reading a result."""
        if self._is_fatal(error):
            return EngineUnavailable(repr(error))
        if not isinstance(error, self._request_error):
            # The library unpacks each response in this process, with assertions about that request alone.
            return _unexpected(error)
        if str(error).startswith("Guided decoding error"):
            return RequestRejected(str(error))
        too_long = self._prompt_too_long(error, request)
        return too_long or EngineError(f"TensorRT-LLM failed the request: {error}")

    def _is_fatal(self, error: Exception) -> bool:
        return isinstance(error, self._fatal_errors) or not self.engine_is_healthy()

    def _prompt_too_long(self, error: Exception, request: Request) -> PromptTooLong | None:
        stated = _CONTEXT_LIMIT.search(str(error))
        if stated is None:
            return None
        limit = int(stated[1]) * self._context_parallel_size  # The worker states one rank's share.
        count = len(request.prompt_ids)
        if count < limit:
            return None
        return PromptTooLong(limit, count)


def _unexpected(error: Exception) -> EngineError:
    logger.error("TensorRT-LLM raised an unexpected exception for one request", exc_info=error)
    return EngineError(f"TensorRT-LLM failed the request: {error!r}")
