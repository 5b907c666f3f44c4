"""Which replica a request should go to: the one that holds its conversation's KV cache, if it has room.

Nothing is remembered. Every ingress works out the same key for each turn of a conversation, and from the
key the same order of replicas.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile, islice, takewhile
from typing import Any

import orjson

PROMPT_START = 1024  # characters or tokens of a raw prompt, which shows no turns
MOST_ITEMS = 256  # messages, or parts of one, that are looked at
OVERLOAD = 1.25  # When all are full, a replica takes its own conversations up to this times the mean load.


def affinity_key(body: Mapping[str, Any], caller: str, first_turn: Sequence[Any] = ()) -> bytes | None:
    """`first_turn` has the stored items that began the conversation. The body has not been validated."""
    cache_key = body.get("prompt_cache_key")
    if isinstance(cache_key, str) and cache_key:
        start = cache_key.encode()
    elif messages := first_turn or body.get("messages") or body.get("input"):
        start = _opening(messages)
    else:
        start = _prompt_start(body.get("prompt"))
    # Callers share no cache, so there is no gain in sending theirs to one place.
    return hashlib.blake2b(caller.encode() + b"\0" + start, digest_size=16).digest() if start else None


def _opening(messages: Any) -> bytes:
    """The user's words before the first answer to them.

    The system prompt is left out, since conversations share it and some clients change it every turn.
    Only text counts: clients move cache markers, and turn strings into parts, between turns.
    """
    if isinstance(messages, str):
        return messages.encode()
    if not isinstance(messages, list):
        return b""
    items = (item for item in islice(messages, MOST_ITEMS) if isinstance(item, dict))
    turns = (item for item in items if item.get("role") not in ("system", "developer"))
    opening = takewhile(_is_users, dropwhile(lambda item: not _is_users(item), turns))
    return "".join(_text(item.get("content")) for item in opening).encode()


def _is_users(item: Mapping[str, Any]) -> bool:
    return item.get("role") == "user"


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (part.get("text") for part in islice(content, MOST_ITEMS) if isinstance(part, dict))
    return "".join(text for text in texts if isinstance(text, str))


def _prompt_start(prompt: Any) -> bytes:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    return orjson.dumps(prompt[:PROMPT_START]) if prompt and isinstance(prompt, str | list) else b""


def ranked(key: bytes, replicas: Iterable[str]) -> list[str]:
    """Rendezvous hashing: when a replica comes or goes, only its own conversations move."""
    return sorted(replicas, key=lambda name: hashlib.blake2b(key + name.encode(), digest_size=8).digest())


def within_bound(loads: Mapping[str, int]) -> str:
    """When every replica is full: the first, in the order given, whose load is not far above the mean."""
    bound = math.ceil(OVERLOAD * (sum(loads.values()) + 1) / len(loads))
    return next(name for name, load in loads.items() if load < bound)
