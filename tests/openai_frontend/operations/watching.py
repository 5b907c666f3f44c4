"""What these suites share: a server with named keys, and ways to see what it recorded."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import SMOL, model_folder
from tests.support.server import NAME, serve, wait_until

SCRIPT = [
    {"match": "hello", "output": "One two three four"},
    {"match": "break", "output": "One two", "finish": "error"},
    {"match": "@dead", "output": "", "finish": "error"},
]


@contextmanager
def keyed(keys, *arguments, names=(NAME,), replayed=True):
    """`keys` maps names to their other settings. The secret of `web` is `sk-web`."""
    source = str(model_folder(SMOL, weights=False))
    with tempfile.TemporaryDirectory() as folder:
        script, config = Path(folder) / "script.jsonl", Path(folder) / "config.yaml"
        script.write_text("".join(json.dumps(line) + "\n" for line in SCRIPT))
        models = [{"model": source, "name": name} for name in names]
        if replayed:
            models = [{**model, "engine": "replay", "replay_file": str(script)} for model in models]
        entries = [{"name": name, "key": f"sk-{name}", **rest} for name, rest in keys.items()]
        config.write_text(json.dumps({"models": models, "keys": entries}))
        with serve("--config", config, *arguments) as server:
            yield server


def bearer(name):
    return {"authorization": f"Bearer sk-{name}"}


def chat_body(content="hello", **fields):
    return {"model": NAME, "messages": [{"role": "user", "content": content}], **fields}


def chat(server, headers, content="hello", **fields):
    return server.http.post("/v1/chat/completions", json=chat_body(content, **fields), headers=headers)


def open_stream(server, headers=None):
    """A stream that runs for thousands of steps."""
    body = chat_body("go on", stream=True, max_tokens=8000)
    return server.http.stream("POST", "/v1/chat/completions", json=body, headers=headers)


def settled(server):
    """A client can have its whole reply a moment before the server accounts for it."""
    wait_until(lambda: server.on_loop(lambda: server.services.operations.open_exchanges == 0))


class Scrape:
    def __init__(self, text):
        self.samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def values(self, name, **labels):
        names = (name, f"openai_frontend_{name}")
        return [s.value for s in self.samples if s.name in names and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        return sum(self.values(name, **labels))
