"""Where responses are kept for `previous_response_id`, and for how long."""

from dataclasses import dataclass

from openai_frontend.settings.option import option


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    """Stored responses"""

    disable_store: bool = option(False, "keep no responses, and refuse previous_response_id")
    store_path: str | None = option(
        None, "the SQLite file (default: $XDG_DATA_HOME/openai-frontend/responses.db)", "FILE", path=True
    )
    store_ttl: int = option(30 * 24 * 3600, "how long a response is kept", "SECONDS", minimum=1)
    store_max_bytes: int = option(
        1 << 30, "the size at which the oldest responses are dropped", "BYTES", minimum=1 << 20
    )
