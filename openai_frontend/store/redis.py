"""The store in Valkey or Redis, which replicas share. Each call is one script, and so atomic.

PREFIX + "index"     a hash: id -> {owner, parent, children, size, chain_size, expires_at}
PREFIX + "leaves"    a sorted set: the ids that nothing continues, by expiry
PREFIX + "size"      the sum of the sizes
PREFIX + "owners"    a sorted set: the owners, by the sum of their sizes
PREFIX + "by:" + it  a sorted set: the leaves of that owner
PREFIX + "of:" + id  a hash: response, items
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import RedisError

from openai_frontend.operations.redis_buckets import connection_pool
from openai_frontend.store.guard import Guard
from openai_frontend.store.interface import SWEEP_BATCH, Bounds, BrokenChain, Record, too_large

PREFIX = "openai-frontend:responses:v1:"
TIMEOUT = 5.0  # seconds for one call, with its wait for a connection
OVERHEAD = 512  # bytes that a record is charged for its keys and its entries in the index
FAILURES = (RedisError, OSError, asyncio.TimeoutError)

# Times are whole milliseconds, which survive the 14 digits that Lua gives a number in text.
COMMON = """
local prefix, now = ARGV[1], tonumber(ARGV[2])
local index, leaves, total = prefix .. 'index', prefix .. 'leaves', prefix .. 'size'
local owners = prefix .. 'owners'
local function content(id) return prefix .. 'of:' .. id end
local function leaves_of(owner) return prefix .. 'by:' .. owner end

local function charge(owner, size)
  redis.call('INCRBY', total, size)
  if tonumber(redis.call('ZINCRBY', owners, size, owner)) <= 0 then redis.call('ZREM', owners, owner) end
end

local function find(id, owner)
  local text = redis.call('HGET', index, id)
  local entry = text and cjson.decode(text)
  return entry and (not owner or entry.owner == owner) and entry
end

local function save(id, entry)
  redis.call('HSET', index, id, cjson.encode(entry))
  for _, set in ipairs({leaves, leaves_of(entry.owner)}) do
    if entry.children == 0 then redis.call('ZADD', set, entry.expires_at, id)
    else redis.call('ZREM', set, id) end
  end
end

local function count_child(entry, change)
  local parent = find(entry.parent, entry.owner)
  if parent then
    parent.children = parent.children + change
    save(entry.parent, parent)
  end
end

local function remove(id)
  local entry = find(id)
  redis.call('ZREM', leaves, id)
  redis.call('HDEL', index, id)
  redis.call('DEL', content(id))
  if entry then
    redis.call('ZREM', leaves_of(entry.owner), id)
    charge(entry.owner, -entry.size)
    count_child(entry, -1)
  end
end
"""
PUT = """
local id, size, limit = ARGV[3], tonumber(ARGV[6]), tonumber(ARGV[7])
if find(id) then return 1 end  -- sent again after a lost reply
local parent = find(ARGV[5], ARGV[4])
local entry = {owner = ARGV[4], parent = ARGV[5], children = 0, size = size, expires_at = now + ARGV[8]}
entry.chain_size = size + (parent and parent.chain_size or 0)
if entry.chain_size > limit then return 0 end
redis.call('HSET', content(id), 'response', ARGV[9], 'items', ARGV[10])
count_child(entry, 1)
charge(entry.owner, size)
while tonumber(redis.call('GET', total)) > limit do
  local largest = redis.call('ZRANGE', owners, -1, -1)[1]
  local oldest = redis.call('ZRANGE', leaves_of(largest), 0, 0)[1]
  if not oldest then
    save(id, entry)
    remove(id)
    return 0
  end
  redis.call('ZREM', leaves_of(largest), oldest)  -- even if its entry has been lost, so that the loop ends
  remove(oldest)
end
save(id, entry)
return 1
"""
GET = """
local entry = find(ARGV[3], ARGV[4])
if not entry or entry.expires_at <= now then return false end
local found = redis.call('HMGET', content(ARGV[3]), 'response', 'items')
return found[1] and {entry.parent, found[1], found[2]}
"""
HISTORY = """
local id, owner, turns = ARGV[3], ARGV[4], {}
local entry = find(id, owner)
if not entry or entry.expires_at <= now then return false end
while id ~= '' do
  entry = find(id, owner)
  local items = entry and redis.call('HGET', content(id), 'items')
  if not items then return {} end
  turns[#turns + 1] = items
  id = entry.parent
end
return turns
"""
DELETE = """
if not find(ARGV[3], ARGV[4]) then return 0 end
remove(ARGV[3])
return 1
"""
SWEEP = """
for _ = 1, tonumber(ARGV[3]) do
  local expired = redis.call('ZRANGEBYSCORE', leaves, '-inf', ARGV[2], 'LIMIT', 0, 1)[1]
  if not expired then return 0 end
  remove(expired)
end
return 1
"""


class RedisStore:
    def __init__(self, url: str, bounds: Bounds) -> None:
        self._bounds = bounds
        self._guard = Guard("--store-url", FAILURES)
        self._pool = connection_pool(url)
        client = Redis(connection_pool=self._pool)
        self._scripts = {
            body: client.register_script(COMMON + body) for body in (PUT, GET, HISTORY, DELETE, SWEEP)
        }

    async def put(self, record: Record) -> None:
        bounds = self._bounds
        names = (record.id, record.owner, record.parent or "")
        numbers = (record.size + OVERHEAD, bounds.size, round(bounds.seconds * 1000))
        if not await self._run(PUT, *names, *numbers, record.response, record.items, size=record.size):
            raise too_large(bounds)

    async def get(self, owner: str, record_id: str) -> Record | None:
        found = await self._run(GET, record_id, owner)
        return Record(record_id, owner, found[0].decode() or None, found[1], found[2]) if found else None

    async def history(self, owner: str, record_id: str) -> list[bytes] | None:
        turns: list[bytes] | None = await self._run(HISTORY, record_id, owner)
        if turns == []:
            raise BrokenChain
        return turns[::-1] if turns else None

    async def delete(self, owner: str, record_id: str) -> bool:
        return bool(await self._run(DELETE, record_id, owner))

    async def sweep(self) -> bool:
        return bool(await self._run(SWEEP, SWEEP_BATCH))

    async def close(self) -> None:
        with suppress(*FAILURES):
            await asyncio.wait_for(self._pool.disconnect(), TIMEOUT)

    async def _run(self, body: str, *arguments: str | bytes | int, size: int = 0) -> Any:
        now = round(self._bounds.clock() * 1000)
        with self._guard.call(size):
            return await asyncio.wait_for(self._scripts[body](args=[PREFIX, now, *arguments]), TIMEOUT)
