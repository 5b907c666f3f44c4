"""One request on any transport: who sent it, and what became of it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from openai_frontend.errors import ApiError
from openai_frontend.models.served import ServedModel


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
