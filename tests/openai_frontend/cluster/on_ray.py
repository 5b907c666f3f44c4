"""A pytest plugin that gives the API tests two replicas on a Ray cluster in place of their own server.

A test is left out if it looks inside the server, or would need a deployment of its own.
"""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support import server as support


class Seen:
    """From outside, metrics show whether any request reached an engine, and nothing more."""

    reached = None

    def __bool__(self):
        return self._inside() if self.reached is None else self.reached

    def _inside(self, *_):
        pytest.skip("looks inside the server")

    __len__ = __iter__ = __getitem__ = __eq__ = __getattr__ = _inside


class Remote(support.Clients):
    @contextmanager
    def engine_requests(self):
        seen, before = Seen(), self._prompt_tokens()
        yield seen
        seen.reached = self._prompt_tokens() != before

    def _prompt_tokens(self):
        lines = self.http.get("/metrics").text.splitlines()
        counts = {line for line in lines if line.startswith("openai_frontend_prompt_tokens_total")}
        assert len(counts) >= 2
        return counts

    def __getattr__(self, name):
        if name in ("live_requests", "model", "on_loop", "services", "urls"):
            pytest.skip("looks inside the server")
        raise AttributeError(name)


class OnRay:
    def __init__(self):
        self._stack = ExitStack()
        self._deployed = self._url = None
        self._shared_fixture = False

    @contextmanager
    def serve(self, *arguments, environ=None):
        """The last deployment is kept, for the next module that wants the same."""
        if not self._shared_fixture:
            pytest.skip("needs a server of its own")
        wanted = [Path(word).read_text() if os.path.isfile(word) else word for word in map(str, arguments)]
        if wanted != self._deployed:
            self._stack.close()
            cluster = ["--ray-address", os.environ["NODES_ADDRESS"], "--store-url", os.environ["NODES_STORE"]]
            spawned = support.spawn(*arguments, *cluster, "--replicas", 2, env=environ)
            self._url, self._deployed = self._stack.enter_context(spawned).clients.url, wanted
        clients = Remote(self._url)
        try:
            yield clients
        finally:
            clients.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        self._shared_fixture = fixturedef.scope == "module"
        try:
            return (yield)
        finally:
            self._shared_fixture = False

    def pytest_collection_modifyitems(self, items):
        for item in items:
            if "server" not in item.fixturenames:
                item.add_marker(pytest.mark.skip("needs a server of its own, or none"))
            elif "monkeypatch" in item.fixturenames:
                item.add_marker(pytest.mark.skip("looks inside the server"))

    def pytest_sessionfinish(self):
        self._stack.close()


def pytest_configure(config):
    plugin = OnRay()
    support.serve = plugin.serve
    config.pluginmanager.register(plugin)
