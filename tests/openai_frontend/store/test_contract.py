"""What every store promises, on SQLite and on a real Redis."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from openai_frontend.errors import InvalidRequest, Unavailable
from openai_frontend.store import BrokenChain, Record
from openai_frontend.store.interface import SWEEP_BATCH, Bounds
from openai_frontend.store.sqlite import SqliteStore
from tests.support.redis_server import free_port, redis_server

LIFE = 1000
SIZE = 1 << 20
LARGE = SIZE // 5  # Four fit.


@pytest.fixture
def clock():
    return SimpleNamespace(now=1_800_000_000.123)


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
async def connect(request, tmp_path, clock):
    """Opens the store, as each of several servers would."""
    bounds = Bounds(LIFE, SIZE, lambda: clock.now)
    async with AsyncExitStack() as stack:
        url = stack.enter_context(redis_server()) if request.param == "redis" else None

        async def opened():
            if url:
                from openai_frontend.store.redis import RedisStore

                store = RedisStore(url, bounds)
            else:
                store = await SqliteStore.open(tmp_path / "responses.db", bounds)
            stack.push_async_callback(store.close)
            return store

        yield opened


@pytest.fixture
async def store(connect):
    return await connect()


@pytest.fixture
def put(store, clock):
    async def put(name, parent=None, size=0, owner="me"):
        clock.now += 1
        record = Record(name, owner, parent, b"\0\xff" + b"r" * size, name.encode())
        await store.put(record)
        return record

    return put


async def present(store, names):
    return "".join([name for name in names if await store.get("me", name)])


async def test_an_empty_store_has_nothing(store):
    assert await store.get("me", "a") is await store.history("me", "a") is None
    assert await store.delete("me", "a") is await store.sweep() is False


async def test_records_come_back_and_branches_keep_apart(store, put):
    records = [await put("a"), await put("b", "a"), await put("c", "a"), await put("d", "b")]
    assert [await store.get("me", name) for name in "abcd"] == records
    assert await store.history("me", "d") == [b"a", b"b", b"d"]
    assert await store.history("me", "c") == [b"a", b"c"]


async def test_owners_keep_apart(store, put):
    await put("a")
    assert await store.get("you", "a") is await store.history("you", "a") is None
    assert await store.delete("you", "a") is False
    await put("b", "a", owner="you")
    with pytest.raises(BrokenChain):
        await store.history("you", "b")
    assert await present(store, "ab") == "a"


@pytest.mark.parametrize("deleted", "ab")
async def test_deleting_an_ancestor_breaks_the_chain_openly(store, put, clock, deleted):
    for name, parent in (("a", None), ("b", "a"), ("c", "b")):
        await put(name, parent)
    assert await store.delete("me", deleted)
    assert await present(store, "abc") == "abc".replace(deleted, "")
    with pytest.raises(BrokenChain):
        await store.history("me", "c")
    clock.now += LIFE + 1
    await store.sweep()
    assert not any([await store.delete("me", name) for name in "abc"])


async def test_an_expired_record_lasts_only_as_history(store, put, clock):
    await put("a")
    await put("x")
    clock.now += LIFE / 2
    await put("b", "a")
    clock.now += LIFE / 2 + 1
    assert await present(store, "axb") == "b"
    assert await store.history("me", "a") is None
    await store.sweep()
    assert not await store.delete("me", "x")
    assert await store.history("me", "b") == [b"a", b"b"]
    clock.now += LIFE
    await store.sweep()
    assert not any([await store.delete("me", name) for name in "ab"])


async def test_a_sweep_works_in_batches(store, put, clock):
    for number in range(SWEEP_BATCH + 1):
        await put(str(number), str(number - 1) if number else None)
    assert len(await store.history("me", str(SWEEP_BATCH))) == SWEEP_BATCH + 1
    clock.now += 2 * LIFE
    assert [await store.sweep(), await store.sweep()] == [True, False]
    assert not await store.delete("me", "0")


async def test_the_oldest_leaves_make_room_and_live_chains_stay_whole(store, put):
    for name, parent in (("a", None), ("x", None), ("y", None), ("b", "a"), ("c", "b")):
        await put(name, parent, LARGE)
    assert await present(store, "abcxy") == "abcy"
    await put("z", None, LARGE)
    assert await store.history("me", "c") == [b"a", b"b", b"c"]
    await put("w", None, 2 * LARGE)
    assert await present(store, "abcxyzw") == "azw"


async def test_one_owners_flood_cannot_push_out_a_smaller_owner(store, put):
    await put("a", None, LARGE)
    for number in range(8):
        await put(str(number), None, LARGE, owner="you")
    await put("long", None, 3 * LARGE, owner="you")
    with pytest.raises(InvalidRequest, match="its share"):
        await put("longer", "long", LARGE + LARGE // 2, owner="you")
    assert await present(store, "a") == "a"
    assert await store.history("you", "long") == [b"long"]
    assert await store.get("you", "longer") is None
    await put("b", None, LARGE + LARGE // 2)
    assert await present(store, "ab") == "ab"
    assert await store.get("you", "long") is None


async def test_what_can_never_fit_is_refused_and_costs_nothing(store, put):
    await put("x", None, LARGE)
    await put("a", None, 3 * LARGE)
    for parent, size in ((None, SIZE), ("a", 3 * LARGE), (None, SIZE - 100)):
        with pytest.raises(InvalidRequest, match="larger than"):
            await put("b", parent, size)
    assert await present(store, "abx") == "ax"


async def test_two_servers_share_a_store_from_its_first_write(connect):
    stores = [await connect(), await connect()]
    names = [str(number) for number in range(40)]
    await asyncio.gather(*(stores[int(n) % 2].put(Record(n, "me", None, b"r", n.encode())) for n in names))
    for store in (*stores, await connect()):
        assert [await store.history("me", name) for name in names] == [[name.encode()] for name in names]


@pytest.mark.slow
async def test_redis_may_go_away_and_come_back():
    from openai_frontend.store.redis import RedisStore

    port, record = free_port(), Record("a", "me", None, b"r", b"i")
    with redis_server(port) as url:
        store = RedisStore(url, Bounds(LIFE, SIZE))
        await store.put(record)
    with pytest.raises(Unavailable):
        await store.put(record)
    with redis_server(port):
        await store.put(record)
        assert await store.get("me", "a") == record
        await store.close()
