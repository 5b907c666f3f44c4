"""The store in Valkey or Redis, which replicas share. Each call is one script, and so atomic.

The keys, each of which starts with PREFIX:

index     a hash: id -> {owner, parent, children, size, chain_size, expires_at}
leaves    a sorted set: the ids of the records that nothing continues, by expiry
size      the sum of the records' sizes
owners    a sorted set: the owners, by the sum of their records' sizes
by:OWNER  a sorted set: that owner's leaves, by expiry
of:ID     a hash: that record's response and items
"""

from __future__ import annotations

from typing import Any

from openai_frontend.operations.redis_connection import FAILURES, RedisConnection
from openai_frontend.store.guard import Guard
from openai_frontend.store.interface import SWEEP_BATCH, Bounds, BrokenChain, Record, too_large

PREFIX = "openai-frontend:responses:v1:"
TIMEOUT = 5.0  # seconds for one call
OVERHEAD = 512  # bytes that a record is charged for its keys and its entries in the index

# Every script starts with COMMON, and takes the prefix and the time as its first two arguments.
# Times are whole milliseconds, because Lua writes only 14 digits of a number.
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
  if not entry or (owner and entry.owner ~= owner) then return false end
  return entry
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
# Returns 1 if the record is stored, and 0 if it does not fit.
PUT = """
local id, owner, parent_id = ARGV[3], ARGV[4], ARGV[5]
local size, limit, lifetime = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
local response, items = ARGV[9], ARGV[10]
if find(id) then return 1 end  -- The client sent the call again after a lost reply.
local parent = find(parent_id, owner)
local entry = {owner = owner, parent = parent_id, children = 0, size = size, expires_at = now + lifetime}
entry.chain_size = size + (parent and parent.chain_size or 0)
if entry.chain_size > limit then return 0 end
redis.call('HSET', content(id), 'response', response, 'items', items)
count_child(entry, 1)
charge(owner, size)
while tonumber(redis.call('GET', total)) > limit do
  local largest = redis.call('ZRANGE', owners, -1, -1)[1]
  local oldest = redis.call('ZRANGE', leaves_of(largest), 0, 0)[1]
  if not oldest then
    -- Nothing is left to evict. Saving the record lets `remove` undo all of the above.
    save(id, entry)
    remove(id)
    return 0
  end
  -- `remove` skips this set if the leaf's entry has been lost, and the loop would then never end.
  redis.call('ZREM', leaves_of(largest), oldest)
  remove(oldest)
end
save(id, entry)
return 1
"""
# Returns the parent's id, the response and the items, or nil.
GET = """
local id, owner = ARGV[3], ARGV[4]
local entry = find(id, owner)
if not entry or entry.expires_at <= now then return false end
local found = redis.call('HMGET', content(id), 'response', 'items')
return found[1] and {entry.parent, found[1], found[2]}
"""
# Returns each turn's items, newest first. Returns nil for an unknown record, and no turns for a broken chain.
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
# Returns 1 if there was such a record.
DELETE = """
local id, owner = ARGV[3], ARGV[4]
if not find(id, owner) then return 0 end
remove(id)
return 1
"""
# Returns 1 if it removed a whole batch, so that more expired leaves may remain.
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
        self._connection = RedisConnection(url, TIMEOUT)
        self._scripts = {
            body: self._connection.script(COMMON + body) for body in (PUT, GET, HISTORY, DELETE, SWEEP)
        }

    async def put(self, record: Record) -> None:
        lifetime_ms = round(self._bounds.seconds * 1000)
        stored = await self._run(
            PUT,
            record.id,
            record.owner,
            record.parent or "",
            record.size + OVERHEAD,
            self._bounds.size,
            lifetime_ms,
            record.response,
            record.items,
            size=record.size,
        )
        if not stored:
            raise too_large(self._bounds)

    async def get(self, owner: str, record_id: str) -> Record | None:
        found = await self._run(GET, record_id, owner)
        if not found:
            return None
        parent, response, items = found
        return Record(record_id, owner, parent.decode() or None, response, items)

    async def history(self, owner: str, record_id: str) -> list[bytes] | None:
        newest_first: list[bytes] | None = await self._run(HISTORY, record_id, owner)
        if newest_first is None:
            return None
        if not newest_first:
            raise BrokenChain
        return newest_first[::-1]

    async def delete(self, owner: str, record_id: str) -> bool:
        return bool(await self._run(DELETE, record_id, owner))

    async def sweep(self) -> bool:
        return bool(await self._run(SWEEP, SWEEP_BATCH))

    async def close(self) -> None:
        await self._connection.close()

    async def _run(self, body: str, *arguments: str | bytes | int, size: int = 0) -> Any:
        """Run one of the scripts. `size` is the bytes that it writes."""
        now_ms = round(self._bounds.clock() * 1000)
        with self._guard.call(size):
            return await self._scripts[body]([], [PREFIX, now_ms, *arguments])
