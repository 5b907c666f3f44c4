"""Statistics, faults, the watchdog and shutdown."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from engine.errors import EngineError, EngineUnavailable
from engine.trtllm import adapter, blocking
from engine.trtllm.stats import Snapshot, _updated
from tests.support.conformance import collect
from tests.support.trtllm_standin.activate import environment
from tests.support.trtllm_standin.rig import endless, until

old = pytest.mark.parametrize("profile", ["1.2"])
new = pytest.mark.parametrize("profile", ["1.3+"])


async def test_the_report_follows_the_engine_and_empties_when_it_idles(start):
    rig = start(max_batch_size=2, llm_options={"kv_cache_config": {"max_tokens": 64000}})
    streams = [rig.engine.generate(endless()) for _ in range(3)]
    await until(lambda: rig.engine.report().kv_used_tokens)
    report = rig.engine.report()
    assert (report.running, report.waiting, report.kv_capacity_tokens) == (2, 1, 64000)
    for stream in streams:
        stream.close()
    await until(lambda: rig.worker.live == 0)
    report = rig.engine.report()
    assert (report.running, report.waiting, report.kv_used_tokens) == (0, 0, 0)
    assert len(rig.worker.stats_threads) == 1 and threading.get_ident() not in rig.worker.stats_threads


@new
async def test_capacity_is_known_before_the_first_request(start):
    assert start().engine.report().kv_capacity_tokens == 1 << 20


def test_every_key_of_the_statistics_is_optional():
    earlier = Snapshot(queued=3, kv_used_tokens=5, kv_capacity_tokens=64, prefill_tokens=7)
    assert _updated(earlier, [{}, {"kvCacheStats": None}]) == Snapshot(0, 0, 64, 7)


async def test_statistics_that_are_off_are_not_polled(start):
    rig = start(llm_options={"enable_iter_perf_stats": False})
    await rig.run(100)
    assert not rig.worker.stats_threads


async def test_statistics_that_fail_are_logged_once_and_harm_nothing(start, caplog):
    rig, attempts = start(), []
    rig.worker.take_stats = lambda: attempts.append(1) or 1 / 0
    await until(lambda: len(attempts) > 2)
    assert len(await rig.tokens(6)) == 6 and rig.engine.report().alive
    assert caplog.text.count("Cannot read") == 1


async def test_an_error_in_a_step_fails_the_running_requests_but_not_the_engine(start, library):
    rig = start()
    stream = await rig.running()
    rig.worker.fail_running(library.llmapi.RequestError("a kernel failed"))
    with pytest.raises(EngineError, match="a kernel failed") as failure:
        await collect(stream)
    assert type(failure.value) is EngineError
    assert len(await rig.tokens(6)) == 6


async def test_a_request_that_the_engine_cancels_is_a_failure(start):
    rig = start()
    stream = await rig.running()
    rig.worker.abort(rig.worker._running[0].result)
    with pytest.raises(EngineError, match="cancelled"):
        await collect(stream)


async def test_any_other_exception_from_a_stream_is_fatal(start):
    rig = start(max_batch_size=1)
    streams = [await rig.running(), rig.engine.generate(endless())]
    rig.worker.fail_running(OSError("broken pipe"))
    for stream in streams:
        with pytest.raises(EngineUnavailable, match="broken pipe"):
            await collect(stream)


async def test_a_dead_worker_fails_open_and_later_streams(start, profile):
    rig = start(max_batch_size=1, stall_timeout=0.05 if profile == "1.2" else 300)
    streams = [rig.engine.generate(endless()) for _ in range(2)]
    rig.worker.hold()
    await until(lambda: len(rig.worker.calls) == 2 or streams[0].ended)
    rig.worker.die()
    for stream in streams:
        with pytest.raises(EngineUnavailable):
            await collect(stream)
    with pytest.raises(EngineUnavailable):
        await rig.run()
    report = rig.engine.report()
    assert not report.alive and not report.recovers
    assert (rig.worker.aborts, len(rig.worker.calls)) == (0, 2), "a send to a dead worker can block"


@new
async def test_a_death_while_idle_is_noticed(start):
    rig = start(stall_timeout=0.02)
    rig.worker.die()
    await until(lambda: not rig.engine.report().alive)


@old
async def test_clients_that_give_up_do_not_hide_a_hang(start):
    rig = start(stall_timeout=0.08)
    rig.worker.die()
    for _ in range(200):
        with rig.engine.generate(endless()):
            await asyncio.sleep(0.03)
        await asyncio.sleep(0.025)
        if not rig.engine.report().alive:
            return
    pytest.fail("the watchdog never fired")


@old
async def test_neither_idleness_nor_a_long_prefill_is_a_stall(start):
    rig = start(stall_timeout=0.02, llm_options={"enable_iter_perf_stats": False})
    rig.engine.report()
    await asyncio.sleep(0.06)
    rig.worker.hold()
    with rig.engine.generate(endless()):
        for chunk in range(1, 30):
            rig.engine._stats.latest = Snapshot(prefill_tokens=chunk)
            await asyncio.sleep(0.002)
        assert rig.engine.report().alive


@old
async def test_a_release_without_a_health_call_serves(start, library, monkeypatch):
    monkeypatch.delattr(library.LLM, "_check_health")
    rig = start()
    assert len(await rig.tokens(6)) == 6
    rig.worker.stop()
    with pytest.raises(EngineUnavailable, match="shutting down"):
        await rig.run()


async def test_close_stops_the_worker_and_the_poller(start):
    before = set(threading.enumerate())
    rig = start()
    await rig.running()
    await asyncio.gather(rig.engine.close(), rig.engine.close())
    assert rig.worker.stopped
    await until(lambda: set(threading.enumerate()) <= before)


@old
async def test_close_gives_up_on_a_shutdown_that_hangs(start, monkeypatch):
    stuck = []
    monkeypatch.setattr(adapter, "SHUTDOWN_TIMEOUT", 0.02)
    monkeypatch.setattr(adapter, "force_exit_if_stuck", stuck.append)
    rig = start()
    rig.worker.die()
    await rig.engine.close()
    assert len(stuck) == 1 and not rig.worker.stopped


CHILD = """
import asyncio, sys, types
from engine import trtllm
from engine.config import EngineConfig
from engine.errors import EngineUnavailable
from engine.protocol import Request, Sampling

trtllm.adapter.SHUTDOWN_TIMEOUT = patience = 0.05 if sys.argv[2] == "dies" else 60
trtllm.blocking.EXIT_GRACE = 0.05
assert trtllm.unusable_reason() == "CUDA_VISIBLE_DEVICES hides every GPU"
assert not {"tensorrt_llm", "torch"} & set(sys.modules)
config = EngineConfig("tensorrt-llm", sys.argv[1], 64, 1000, stall_timeout=patience)
engine = trtllm.load(config, types.SimpleNamespace(eos_token_id=2))

async def main():
    try:
        print([step async for step in engine.generate(Request([1], Sampling(50)))][-1].finish, flush=True)
    except EngineUnavailable:
        print("unavailable", flush=True)
    await engine.close()

asyncio.run(main())
"""


@pytest.mark.parametrize(("fate", "output", "status"), [("lives", "length", 0), ("dies", "unavailable", 1)])
def test_a_process_exits_even_if_the_librarys_exit_hook_would_hang(model, fate, output, status):
    env = environment("1.2", die_after=3 if fate == "dies" else -1) | {"CUDA_VISIBLE_DEVICES": ""}
    root = Path(blocking.__file__).parents[2]
    command = [sys.executable, "-c", CHILD, model, fate]
    child = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True, timeout=60)
    assert (child.stdout.strip(), child.returncode) == (output, status), child.stderr
