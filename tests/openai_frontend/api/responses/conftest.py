import pytest

from tests.support.responses import call, respond
from tests.support.server import replay
from tests.support.templates import template_path

THOUGHT = "<think>\nLet me think.\n</think>\n\n"
SCRIPT = [
    {"match": "sunny, 21", "output": "It is sunny."},
    {"match": "@hello", "output": 'Hello, 100% "naïve" 😀 friend.'},
    {"match": "@everything", "output": f"{THOUGHT}Looking.\n{call('weather', city='Oslo')}\n{call('now')}"},
    {"match": "@think", "output": f"{THOUGHT}think 😀 again"},
    {"match": "@weather", "output": THOUGHT + call("weather", city="Oslo")},
    {"match": "@far", "output": call("weather", city="far " * 100)},
    {"match": "@after", "output": call("weather", city="Oslo") + "\nOslo is next."},
    {"match": "@patch", "output": call("patch", input='BEGIN\n+ say "é😀" \\ twice\nEND\n')},
    {"match": "@spaces", "output": "\n".join(map(call, ("goals__get", "goals.get", "get", "unheard_of")))},
    {"match": "@search", "output": call("tool_search", query="goal")},
    {"match": "@json", "output": '{"city": "Oslo"}'},
    {"match": "@empty", "output": ""},
    {"match": "@fail", "output": "so far so good", "finish": "error"},
    {"match": "@dead", "output": "", "finish": "error"},
]


@pytest.fixture(scope="module")
def server():
    flags = ("--chat-template", template_path("qwen3"), "--max-model-len", 65536, "--default-max-tokens", 200)
    with replay(SCRIPT, *flags) as running:
        yield running


@pytest.fixture
def prompt_of(server):
    """The prompt that a request makes."""

    def prompt(input="hi", **fields):
        with server.engine_requests() as seen:
            respond(server, input, **{"max_output_tokens": 1, **fields})
        return server.model.tokenizer.decode(seen[0].prompt_ids)

    return prompt
