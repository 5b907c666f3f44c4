"""The playground's files as the server sends them. tests/end_to_end/test_playground.py drives the page."""

import re

import httpx
import pytest

from openai_frontend.api.playground.routes import FOLDER
from tests.support.server import replay


@pytest.fixture(scope="module")
def server():
    with replay((), "--api-key", "sk-test") as running:
        yield running


def test_every_file_is_reached_from_the_page_by_a_relative_url_and_needs_no_key(server):
    waiting, types = [httpx.URL(f"{server.url}/")], {}
    while waiting:
        url = waiting.pop()
        response = server.http.get(url)
        assert response.status_code == 200, url
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert "unsafe" not in response.headers["content-security-policy"]
        types[url.path.rpartition("/")[2] or "index.html"] = response.headers["content-type"].split(";")[0]
        for link in re.findall(r'(?:src=|href=|from )"([^"]+\.\w+)"', response.text):
            assert link.startswith(("./", "playground/"))
            waiting += [url.join(link)] * (link.rpartition("/")[2] not in types)
    assert types.keys() == {path.name for path in FOLDER.iterdir()}
    assert (types["main.js"], types["page.css"]) == ("text/javascript", "text/css")


@pytest.mark.parametrize("name", ["missing.js", "..%2f__init__.py", "%2e%2e", "main.js%00", "index.html"])
def test_nothing_else_is_served(server, name):
    assert server.http.get(f"/playground/{name}").status_code == 404
