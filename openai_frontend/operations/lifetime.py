"""What every transport does around a request."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Callable, Mapping

from openai_frontend.models.registry import Registry
from openai_frontend.models.served import ServedModel
from openai_frontend.operations.access import Access
from openai_frontend.operations.exchange import Exchange
from openai_frontend.operations.keys import Keys, check_rights
from openai_frontend.operations.load_report import FORMAT_HEADER, LOAD_HEADER, load_header
from openai_frontend.operations.logs import log_request
from openai_frontend.operations.metrics import Metrics
from openai_frontend.operations.rates import Rates, open_buckets
from openai_frontend.operations.tracing import start_tracing
from openai_frontend.settings import Settings

logger = logging.getLogger(__name__)

REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)


class Operations:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self.open_exchanges = 0
        self.metrics = Metrics(registry)
        self._keys = Keys(settings)
        self._rates = Rates(open_buckets(settings))
        self._spans = start_tracing()

    def begin(self, method: str, path: str, headers: Mapping[str, str]) -> Exchange:
        """Open an exchange. The transport must `end` it."""
        self.open_exchanges += 1
        request_id = headers.get("x-request-id")
        if request_id is None or not REQUEST_ID.fullmatch(request_id):
            request_id = "req_" + os.urandom(12).hex()
        return Exchange(request_id, method, path, headers)

    def authenticate(self, exchange: Exchange, access: Access) -> None:
        """Set the exchange's caller, or raise. A health check has no caller."""
        if access != "health":
            exchange.caller = self._keys.identify(exchange.headers)
        self._keys.check_restriction(exchange.headers, access)
        check_rights(exchange.caller, access)
        exchange.routine = access in ("health", "metrics")  # Last, so that every wrong key leaves a trace.

    async def check_rates(self, exchange: Exchange) -> None:
        """Count a request that uses a model against its caller's rates, or raise."""
        await self._rates.count(exchange)

    async def reserve_tokens(self, exchange: Exchange, tokens: int) -> None:
        """Hold the tokens that a request may use against its caller's rate, or raise. `end` settles them."""
        await self._rates.reserve(exchange, tokens)

    def gap_observer(self, model: ServedModel) -> Callable[[float, int], None]:
        """What a generation tells of each read: the seconds since its last tokens, and how many came now."""
        return self.metrics.gap_observer(model)

    def response_headers(self, exchange: Exchange) -> dict[str, str]:
        """The headers to add, at the moment when a response starts."""
        headers = {"x-request-id": exchange.request_id, **exchange.response_headers}
        if "anthropic-version" in exchange.headers:  # Anthropic's SDKs know it by another name.
            headers["request-id"] = exchange.request_id
        form = exchange.headers.get(FORMAT_HEADER)
        if form and exchange.model and (load := load_header(exchange.model.report(), form)):
            headers[LOAD_HEADER] = load
        return headers

    def end(self, exchange: Exchange) -> None:
        """Release what the request held, and then account for it."""
        self.open_exchanges -= 1
        while exchange.cleanups:
            try:
                exchange.cleanups.pop()()
            except Exception:  # The others must still run, or a model could never be unloaded.
                logger.exception("A clean-up failed for request %s", exchange.request_id)
        now = time.monotonic()
        if exchange.routine:
            log_request(exchange, now, logging.DEBUG)
            return
        self._rates.settle(exchange)
        self.metrics.record(exchange, now)
        log_request(exchange, now, logging.INFO)
        if self._spans:
            self._spans.record(exchange, now)

    async def close(self) -> None:
        """Flush and release what telemetry holds."""
        await self._rates.close()
        if self._spans:
            await self._spans.close()
