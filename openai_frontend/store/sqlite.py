"""The store in a SQLite file, which several servers on one machine may share.

The file is made by the first write, so a server that never stores needs no folder to write in.
"""

from __future__ import annotations

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import TypeVar

from openai_frontend.errors import StartupError, Unavailable
from openai_frontend.store.guard import Guard
from openai_frontend.store.interface import SWEEP_BATCH, Bounds, BrokenChain, Record, too_large
from openai_frontend.store.sqlite_file import ForeignFile, connect, pragma, transaction

T = TypeVar("T")

# A record and its ancestors. The record itself has depth 0.
SELECT_CHAIN = """
WITH RECURSIVE chain (id, parent, depth) AS (
    SELECT id, parent, 0 FROM responses WHERE id = :id AND owner = :owner AND expires_at > :now
    UNION ALL
    SELECT r.id, r.parent, depth + 1 FROM chain JOIN responses r ON r.id = chain.parent AND r.owner = :owner
)
SELECT depth, parent, items FROM chain JOIN contents USING (id)
"""
SELECT_RECORD = """
SELECT id, owner, parent, response, items FROM responses JOIN contents USING (id)
WHERE id = ? AND owner = ? AND expires_at > ?
"""
LARGEST_OWNER = "SELECT owner FROM owners ORDER BY size DESC LIMIT 1"


class _DatabaseThread:
    """A thread, and the connection that only it uses."""

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, name)
        self._database: Connection | None = None

    async def run(self, work: Callable[[Connection], T], *, create: bool = False) -> T | None:
        """Run `work` on the thread. Without `create`, this returns None while the file does not exist."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, work, create)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._close)
        self._thread.shutdown(wait=False)

    def _run(self, work: Callable[[Connection], T], create: bool) -> T | None:
        if self._database is None:
            if not create and not os.path.exists(self._path):
                return None
            self._database = connect(self._path)
        return work(self._database)

    def _close(self) -> None:
        if self._database:
            self._database.close()


class SqliteStore:
    def __init__(self, path: Path, bounds: Bounds) -> None:
        self._bounds = bounds
        self._guard = Guard(str(path), (sqlite3.Error, OSError, ForeignFile))
        self._writer = _DatabaseThread(path, "store-write")
        # Reads have their own thread, so that they go on while a write waits for another server's lock.
        self._reader = _DatabaseThread(path, "store-read")

    @classmethod
    async def open(cls, path: Path, bounds: Bounds) -> SqliteStore:
        """Open the store, and check its file if there is one.

        Another program's file, or a newer release's, stops the start. Any other fault may be temporary, so
        it is only logged.
        """
        store = cls(path, bounds)
        with suppress(Unavailable), store._guard.call():
            try:
                await store._writer.run(store._sweep)
            except ForeignFile as error:
                await store.close()
                raise StartupError(str(error)) from None
        return store

    async def put(self, record: Record) -> None:
        with self._guard.call(record.size):
            await self._writer.run(lambda database: self._put(database, record), create=True)

    async def get(self, owner: str, record_id: str) -> Record | None:
        values = (record_id, owner, self._bounds.clock())
        with self._guard.call():
            rows = await self._reader.run(lambda database: database.execute(SELECT_RECORD, values).fetchall())
        return Record(*rows[0]) if rows else None

    async def history(self, owner: str, record_id: str) -> list[bytes] | None:
        values = {"id": record_id, "owner": owner, "now": self._bounds.clock()}
        with self._guard.call():
            rows = await self._reader.run(lambda database: database.execute(SELECT_CHAIN, values).fetchall())
        if not rows:
            return None
        # Oldest first. With ORDER BY, SQLite would copy users' text to a temporary file to sort it.
        rows.sort(reverse=True)
        _, parent_of_oldest, _ = rows[0]
        if parent_of_oldest is not None:
            raise BrokenChain
        return [items for _, _, items in rows]

    async def delete(self, owner: str, record_id: str) -> bool:
        with self._guard.call():
            return bool(await self._writer.run(lambda database: _delete(database, owner, record_id)))

    async def sweep(self) -> bool:
        with self._guard.call():
            return bool(await self._writer.run(self._sweep))

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()

    def _put(self, database: Connection, record: Record) -> None:
        """Raising rolls the transaction back, and so restores whatever was evicted."""
        bounds = self._bounds
        with transaction(database, write=True):
            chain_size = record.size + _chain_size(database, record.owner, record.parent)
            if chain_size > bounds.size:
                raise too_large(bounds)
            _insert(database, record, chain_size, expires_at=bounds.clock() + bounds.seconds)
            while _file_size(database) > bounds.size:
                evicted = _remove_oldest_leaf(database, f"owner = ({LARGEST_OWNER}) AND id != ?", record.id)
                if not evicted:
                    raise too_large(bounds)

    def _sweep(self, database: Connection) -> bool:
        now = self._bounds.clock()
        removed = 0
        with transaction(database, write=True):
            while removed < SWEEP_BATCH and _remove_oldest_leaf(database, "expires_at <= ?", now):
                removed += 1
        if removed == SWEEP_BATCH:
            return True
        # Until a checkpoint, erased text lives on in the write-ahead log and in the file's older pages.
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return False


def _chain_size(database: Connection, owner: str, record_id: str | None) -> int:
    """The bytes of a record and its ancestors, or 0 if there is no such record."""
    query = "SELECT chain_size FROM responses WHERE id = ? AND owner = ?"
    row = database.execute(query, (record_id, owner)).fetchone()
    if row is None:
        return 0
    return int(row[0])


def _insert(database: Connection, record: Record, chain_size: int, expires_at: float) -> None:
    _count_child(database, record.owner, record.parent, 1)
    database.execute(
        "INSERT INTO responses VALUES (?, ?, ?, 0, ?, ?, ?)",
        (record.id, record.owner, record.parent, chain_size, expires_at, record.size),
    )
    _charge(database, record.owner, record.size)
    database.execute("INSERT INTO contents VALUES (?, ?, ?)", (record.id, record.items, record.response))


def _count_child(database: Connection, owner: str, parent: str | None, change: int) -> None:
    query = "UPDATE responses SET children = children + ? WHERE id = ? AND owner = ?"
    database.execute(query, (change, parent, owner))


def _charge(database: Connection, owner: str, size: int) -> None:
    """Add to the bytes that an owner holds."""
    database.execute("INSERT OR IGNORE INTO owners VALUES (?, 0)", (owner,))
    database.execute("UPDATE owners SET size = size + ? WHERE owner = ?", (size, owner))


def _file_size(database: Connection) -> int:
    """The file's size after the next commit, which gives the free pages back to the file system."""
    pages = pragma(database, "page_count") - pragma(database, "freelist_count")
    return pages * pragma(database, "page_size")


def _delete(database: Connection, owner: str, record_id: str) -> bool:
    with transaction(database, write=True):
        return _remove_first(database, "id = ? AND owner = ?", record_id, owner)


def _remove_oldest_leaf(database: Connection, condition: str, value: object) -> bool:
    return _remove_first(database, f"children = 0 AND {condition} ORDER BY expires_at", value)


def _remove_first(database: Connection, where: str, *values: object) -> bool:
    """Remove the first record that an SQL condition matches. Returns False if none does."""
    query = f"SELECT id, parent, owner, size FROM responses WHERE {where} LIMIT 1"
    row = database.execute(query, values).fetchone()
    if row is None:
        return False
    record_id, parent, owner, size = row
    database.execute("DELETE FROM responses WHERE id = ?", (record_id,))
    database.execute("DELETE FROM contents WHERE id = ?", (record_id,))
    _count_child(database, owner, parent, -1)
    _charge(database, owner, -size)
    return True
