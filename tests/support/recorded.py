"""Requests shaped like those of real agents and SDKs."""

import json
from pathlib import Path


def recorded_requests(path):
    """Those for one route, each with `client`, `headers` and `body`."""
    lines = (Path(__file__).parent / "client_requests.jsonl").read_text().splitlines()
    return [request for request in map(json.loads, lines) if request["path"] == path]
