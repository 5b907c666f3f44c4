"""The SQLite store's file: its place, mode, size and version, and what a lock on it does."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from engine.errors import StartupError
from openai_frontend.errors import Unavailable
from openai_frontend.settings import Settings
from openai_frontend.store import Record, default_path, guard, open_store

SIZE = 1 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "responses.db"


def opened(path, **settings):
    return open_store(Settings(models=(), store_path=str(path), store_max_bytes=SIZE, **settings))


def record(name, text=b"i"):
    return Record(str(name), "me", None, b"r", text)


def count(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT count(*) FROM contents").fetchone()[0]


@pytest.mark.parametrize(
    ("data", "folder"), [("/data", "/data"), ("", "/home/u/.local/share"), ("here", "/home/u/.local/share")]
)
def test_the_default_path_follows_xdg(monkeypatch, data, folder):
    monkeypatch.setenv("HOME", "/home/u")
    monkeypatch.setenv("XDG_DATA_HOME", data)
    assert str(default_path()) == f"{folder}/openai-frontend/responses.db"


async def test_the_first_write_makes_private_files(path):
    async with opened(path) as store:
        await store.get("me", "a")
        assert not path.parent.exists()
        await store.put(record("a"))
        assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 3
    assert path.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("size", [2100, 70_000])
async def test_the_file_stays_within_its_bound(path, size):
    async with opened(path) as store:
        for number in range(3 * SIZE // size // 2):
            await store.put(record(number, b"x" * size))
            assert path.stat().st_size <= SIZE
    assert SIZE * 0.8 < path.stat().st_size <= SIZE


async def test_deleted_text_leaves_the_file(path):
    async with opened(path) as store:
        await store.put(record("a", b"secret " * 50_000))
        await store.put(record("b"))
        await store.delete("me", "a")
    assert b"secret" not in path.read_bytes()
    assert path.stat().st_size < 50_000


async def test_a_sweep_clears_deleted_text_from_the_log_of_an_open_store(path):
    async with opened(path) as store:
        await store.put(record("a", b"secret " * 100))
        await store.delete("me", "a")
        await store.sweep()
        assert b"secret" not in path.read_bytes() + path.with_name(f"{path.name}-wal").read_bytes()


async def test_an_idle_store_is_swept(path):
    async with opened(path, store_ttl=0.05) as store:
        await store.put(record("a"))
        while await asyncio.to_thread(count, path):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        assert not await store.delete("me", "a")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("PRAGMA user_version = 99", "newer release.*version 99"),
        ("PRAGMA application_id = 7", "another program"),
    ],
)
async def test_a_file_that_is_not_ours_to_use_is_refused_untouched(path, change, message):
    async with opened(path) as store:
        await store.put(record("a"))
    with closing(sqlite3.connect(path)) as database:
        database.execute(change)
    before = path.read_bytes()
    with pytest.raises(StartupError, match=message):
        async with opened(path):
            pass
    assert path.read_bytes() == before


async def test_a_damaged_file_does_not_stop_the_server(path, caplog):
    path.parent.mkdir()
    path.write_bytes(b"not a database" * 100)
    async with opened(path) as store:
        with pytest.raises(Unavailable):
            await store.put(record("a"))
    assert [str(path) in entry.getMessage() for entry in caplog.records] == [True]


@pytest.mark.parametrize(("limit", "value"), [("MAX_CALLS", 3), ("MAX_BYTES", 6)])
async def test_a_lock_holds_up_only_a_bounded_number_of_writes(path, monkeypatch, limit, value):
    monkeypatch.setattr(guard, limit, value)
    async with opened(path) as store:
        await store.put(record("a"))
        with closing(sqlite3.connect(path, isolation_level=None)) as other_server:
            other_server.execute("BEGIN IMMEDIATE")
            writes = [asyncio.create_task(store.put(record(number))) for number in range(2)]
            await asyncio.sleep(0)
            assert await store.get("me", "a") == record("a")
            writes.append(asyncio.create_task(store.put(record(2))))
            await asyncio.sleep(0)
            with pytest.raises(Unavailable):
                await store.put(record("one too many"))
            assert not any(write.done() for write in writes)
        await asyncio.gather(*writes)
    assert count(path) == 4
