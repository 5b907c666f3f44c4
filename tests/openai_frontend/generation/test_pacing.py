import asyncio

import pytest

from openai_frontend.generation import pacing
from tests.support.chat import collect_chat, comparable
from tests.support.server import replay


def spacings(monkeypatch, generations, loads):
    """The pacer's spacing after each of these windows, given as the loop's share of a core."""
    pacer, now, cpu, seen = pacing.Pacer(), 1.0, 0.0, []
    monkeypatch.setattr(pacing, "thread_time", lambda: cpu)
    for _ in range(generations):
        pacer.join()
    for load in [0, *loads]:
        now, cpu = now + pacing.WINDOW, cpu + load * pacing.WINDOW
        pacer.measure(now)
        seen.append(pacer.spacing)
    return pacer, seen[1:]


@pytest.mark.parametrize(("generations", "load"), [(500, 0.7), (pacing.CROWD - 1, 1.0)])
def test_nothing_is_held_while_there_is_time(monkeypatch, generations, load):
    assert set(spacings(monkeypatch, generations, [load] * 20)[1]) == {0}


def test_the_spacing_grows_to_its_bound_and_goes_when_the_load_does(monkeypatch):
    _, seen = spacings(monkeypatch, 100, [1.0] * 10 + [0.7] * 20)
    assert (seen[0], seen[9], max(seen), seen[-1]) == (0.002, 0.018, 0.018, 0)


async def test_a_held_reader_is_woken_and_a_crowd_that_leaves_ends_the_spacing(monkeypatch):
    pacer, _ = spacings(monkeypatch, pacing.CROWD, [1.0])
    woken = asyncio.Event()
    pacer.schedule(woken.set, pacing.monotonic())
    await woken.wait()
    pacer.leave()
    assert pacer.spacing == 0


def test_a_spaced_stream_has_the_same_text_in_fewer_events(monkeypatch):
    with replay() as server:
        plain = server.chat(max_tokens=300).json()
        monkeypatch.setattr(pacing, "CROWD", 0)
        monkeypatch.setattr(pacing.Pacer, "measure", lambda pacer, now: None)
        server.services.pipeline._pacer.spacing = 1.0
        assert comparable(collect_chat(server, max_tokens=300)) == comparable(plain)
        assert server.chat(max_tokens=300, stream=True).text.count("data: ") < 50
