"""One request on any transport: who sent it, and what became of it."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from openai_frontend.errors import ApiError
from openai_frontend.models.served import ServedModel

CLIENT_LEFT = 499  # nginx's status for it
PLAIN_PATH = re.compile(r"[\w./-]{1,200}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Caller:
    name: str  # for logs; never the key
    id: str  # stable across restarts and replicas: owns stored responses, and salts every cache
    admin: bool = False
    models: frozenset[str] | None = None  # None allows every model
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


ANONYMOUS = Caller("anonymous", "anonymous", admin=True)  # everybody, on a server with no keys
NOBODY = Caller("-", "-", models=frozenset())  # a request that has shown no key


@dataclass(slots=True, eq=False)
class Exchange:
    """Transports open and end it, the pipeline fills it in, and logs, metrics and traces read it.

    Times are `time.monotonic()`.
    """

    request_id: str
    method: str
    path: str
    headers: Mapping[str, str]  # the request's, with lower-case names
    caller: Caller = NOBODY
    started_at: float = field(default_factory=time.monotonic)
    response_headers: dict[str, str] = field(default_factory=dict)
    cleanups: list[Callable[[], object]] = field(default_factory=list)  # run last to first at the end

    routine: bool = False  # a health check or a scrape: not counted or traced, and logged only at debug
    counted: bool = False  # against its caller's request rate
    reserved_tokens: int = 0  # against its caller's token rate

    model: ServedModel | None = None
    requested_model: str | None = None  # set with `model`: the alias or adapter that was named
    operation: str | None = None  # "chat", "text_completion", "embeddings" or "rerank"
    parameters: Mapping[str, float | int] = field(default_factory=dict)  # temperature, top_p, max_tokens
    queued_at: float | None = None
    admitted_at: float | None = None
    first_token_at: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reasons: list[str] = field(default_factory=list)  # one for each choice that finished
    cache_hit: bool | None = None  # None unless the response cache was asked

    status: int | None = None  # in HTTP's numbers, whatever the transport; None if nothing was sent
    error: ApiError | None = None  # also one that was sent inside a stream
    cancelled: bool = False  # the client left first

    @property
    def outcome(self) -> int:
        """The status for logs and metrics, where a stream that began with 200 counts as it ended."""
        if self.error:
            return self.error.status
        return CLIENT_LEFT if self.cancelled or self.status is None else self.status

    @property
    def error_code(self) -> str | None:
        return (self.error.code or self.error.type) if self.error else None

    @property
    def printable_path(self) -> str:
        """One short word, whatever the client sent."""
        return self.path if PLAIN_PATH.fullmatch(self.path) else quote(self.path[:200], errors="replace")
