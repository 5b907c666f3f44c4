"""Who a request comes from, and whether they may do what it asks."""

from __future__ import annotations

import hashlib
import hmac
import secrets
from collections.abc import Mapping

from openai_frontend.errors import Forbidden, Unauthorized
from openai_frontend.operations.access import Access
from openai_frontend.operations.exchange import ANONYMOUS, Caller
from openai_frontend.settings.access import AccessSettings, KeySettings

# The groups of --openai-restricted-api that can guard each kind of route. The first that is set applies.
GROUPS: dict[Access, tuple[str, ...]] = {
    "inference": ("inference",),
    "models": ("model-repository",),
    "admin": ("model-management", "model-repository"),
    "metrics": ("metrics",),
    "health": ("health",),
}
CHALLENGE = {"www-authenticate": "Bearer"}


class HeaderRefused(Unauthorized):
    """In Triton's words."""

    type = "authentication_error"
    code = "invalid_auth"


class Keys:
    def __init__(self, settings: AccessSettings) -> None:
        self._pepper = secrets.token_bytes(16)
        callers = {key: _unnamed(key, place) for place, key in enumerate(settings.api_key, 1)}
        callers |= {entry.key: _named(entry) for entry in settings.keys}
        self._callers = {self._digest(key.encode()): caller for key, caller in callers.items()}
        by_group = {group: rule for rule in settings.openai_restricted_api for group in rule.groups}
        self._restrictions: dict[Access, tuple[str, bytes]] = {}
        for access, groups in GROUPS.items():
            if rule := next((by_group[group] for group in groups if group in by_group), None):
                self._restrictions[access] = (rule.header, self._digest(rule.value.encode()))

    def identify(self, headers: Mapping[str, str]) -> Caller:
        """Some clients fill in both headers, one with a placeholder, so either will do."""
        if not self._callers:
            return ANONYMOUS
        scheme, _, token = headers.get("authorization", "").partition(" ")
        shown = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        for key in shown:
            if key and (caller := self._callers.get(self._digest(_as_sent(key)))):
                return caller
        problem = "The API key is incorrect." if any(shown) else "This server needs an API key."
        raise Unauthorized(
            f"{problem} Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.", headers=CHALLENGE
        )

    def check_restriction(self, headers: Mapping[str, str], access: Access) -> None:
        if restriction := self._restrictions.get(access):
            name, expected = restriction
            value = headers.get(name.lower())
            if not value or not hmac.compare_digest(self._digest(_as_sent(value)), expected):
                raise HeaderRefused(f"This API is restricted, expecting header '{name}' with valid value")

    def _digest(self, secret: bytes) -> bytes:
        """Only these are compared. Nobody can predict one, so timing says nothing about a near miss."""
        return hashlib.blake2s(secret, key=self._pepper).digest()


def check_rights(caller: Caller, access: Access) -> None:
    if caller.admin:
        return
    if access == "admin":
        raise Forbidden("Loading and unloading models needs an admin key.", code="admin_required")
    if access == "metrics" and caller.models is not None:
        raise Forbidden("Metrics cover every model, and this key does not.", code="admin_required")


def _as_sent(value: str) -> bytes:
    return value.encode("latin-1", "backslashreplace")


# Ids own stored responses, so changing how they are made would orphan those.
def _named(entry: KeySettings) -> Caller:
    return Caller(
        entry.name,
        "n1-" + hashlib.sha256(entry.name.encode()).hexdigest()[:32],
        entry.admin,
        None if entry.models is None else frozenset(entry.models),
        entry.requests_per_minute,
        entry.tokens_per_minute,
    )


def _unnamed(key: str, place: int) -> Caller:
    """The id has only the key to come from, so the hash is slow: a leaked store must not help to guess it."""
    digest = hashlib.pbkdf2_hmac("sha256", key.encode(), b"openai-frontend caller", 100_000, 16)
    return Caller(f"api-key-{place}", "k1-" + digest.hex(), admin=True)
