"""What every transport does around a request."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping

from openai_frontend.models.registry import Registry
from openai_frontend.models.served import ServedModel
from openai_frontend.operations.access import Access
from openai_frontend.operations.exchange import ANONYMOUS, Exchange
from openai_frontend.settings import Settings


class Operations:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self.open_exchanges = 0

    def begin(self, method: str, path: str, headers: Mapping[str, str]) -> Exchange:
        """Open an exchange. The transport must `end` it."""
        self.open_exchanges += 1
        return Exchange(f"req_{secrets.token_hex(12)}", method, path, headers)

    def authenticate(self, exchange: Exchange, access: Access) -> None:
        """Set the exchange's caller, or raise."""
        exchange.caller = ANONYMOUS

    async def check_rates(self, exchange: Exchange) -> None:
        """Count a request that uses a model against its caller's rates, or raise."""

    def gap_observer(self, model: ServedModel) -> Callable[[float, int], None]:
        """What a generation tells of each read: the seconds since its last tokens, and how many came now."""
        return lambda seconds, tokens: None

    def response_headers(self, exchange: Exchange) -> dict[str, str]:
        """The headers to add, at the moment when a response starts."""
        return {"x-request-id": exchange.request_id, **exchange.response_headers}

    def end(self, exchange: Exchange) -> None:
        """Release what the request held, and then account for it."""
        self.open_exchanges -= 1
        while exchange.cleanups:
            exchange.cleanups.pop()()

    async def close(self) -> None:
        """Flush and release what telemetry holds."""
