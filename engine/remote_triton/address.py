"""Where the server is, and how channels to it behave."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from engine.errors import StartupError

MAX_RESPONSE_BYTES = 64 * 2**20
_URL = re.compile(r"(?:grpc(?P<tls>s)?://)?(?P<target>(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>\d{1,5}))/?")


@dataclass(frozen=True, slots=True)
class Address:
    target: str
    tls: bool

    @classmethod
    def parse(cls, url: str | None) -> Address:
        match = _URL.fullmatch((url or "").strip())
        if not match or not 0 < int(match["port"]) < 65536:
            raise StartupError(
                "--triton-url must be the server's gRPC address, as HOST:PORT or grpcs://HOST:PORT. "
                "Triton's usual gRPC port is 8001."
            )
        return cls(match["target"], tls=bool(match["tls"]))

    def client_arguments(self, *, wait_for_ready: bool) -> dict[str, Any]:
        """The arguments for tritonclient's blocking or asyncio client.

        With `wait_for_ready`, a call waits for a connection. Otherwise it fails at once if there is none.
        """
        every_method = {"name": [{}], "waitForReady": wait_for_ready}
        options: dict[str, int | str] = {
            "grpc.max_receive_message_length": MAX_RESPONSE_BYTES,
            # gRPC's own back-off grows to two minutes, and is shared by a process's channels.
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 1000,
            "grpc.use_local_subchannel_pool": 1,
            # Drops a connection whose far end has gone. Triton hangs up on pings under 5 minutes apart.
            "grpc.keepalive_time_ms": 330_000,
            "grpc.keepalive_timeout_ms": 20_000,
            "grpc.service_config": json.dumps({"methodConfig": [every_method]}),
        }
        return {"url": self.target, "ssl": self.tls, "channel_args": list(options.items())}
