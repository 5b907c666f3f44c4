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

CHAIN = """
WITH RECURSIVE chain (id, parent, depth) AS (
    SELECT id, parent, 0 FROM responses WHERE id = :id AND owner = :owner AND expires_at > :now
    UNION ALL
    SELECT r.id, r.parent, depth + 1 FROM chain JOIN responses r ON r.id = chain.parent AND r.owner = :owner
)
SELECT depth, parent, items FROM chain JOIN contents USING (id)
"""
ONE = """
SELECT id, owner, parent, response, items FROM responses JOIN contents USING (id)
WHERE id = ? AND owner = ? AND expires_at > ?
"""
LARGEST_OWNER = "SELECT owner FROM owners ORDER BY size DESC LIMIT 1"


class _Lane:
    """A thread, and the connection that only it uses."""

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, name)
        self._database: Connection | None = None

    async def run(self, work: Callable[[Connection], T], *, create: bool = False) -> T | None:
        """None if there is no file yet."""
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
        self._writer = _Lane(path, "store-write")
        self._reader = _Lane(path, "store-read")  # Reads need not wait for another server's lock.

    @classmethod
    async def open(cls, path: Path, bounds: Bounds) -> SqliteStore:
        """Refuses a file that is not ours to use. Any other fault may pass, so it is only logged."""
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
            rows = await self._reader.run(lambda database: database.execute(ONE, values).fetchall())
        return Record(*rows[0]) if rows else None

    async def history(self, owner: str, record_id: str) -> list[bytes] | None:
        values = {"id": record_id, "owner": owner, "now": self._bounds.clock()}
        with self._guard.call():
            rows = await self._reader.run(lambda database: database.execute(CHAIN, values).fetchall())
        if not rows:
            return None
        rows.sort(reverse=True)  # here, since SQLite would sort the text in a temporary file
        if rows[0][1] is not None:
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
        bounds, parent = self._bounds, (record.parent, record.owner)
        with transaction(database, write=True):
            above = database.execute("SELECT chain_size FROM responses WHERE id = ? AND owner = ?", parent)
            chain_size = record.size + sum(size for (size,) in above)
            if chain_size > bounds.size:
                raise too_large(bounds)
            database.execute(
                "UPDATE responses SET children = children + 1 WHERE id = ? AND owner = ?", parent
            )
            expires_at = bounds.clock() + bounds.seconds
            database.execute(
                "INSERT INTO responses VALUES (?, ?, ?, 0, ?, ?, ?)",
                (record.id, record.owner, record.parent, chain_size, expires_at, record.size),
            )
            _charge(database, record.owner, record.size)
            database.execute(
                "INSERT INTO contents VALUES (?, ?, ?)", (record.id, record.items, record.response)
            )
            while _file_size(database) > bounds.size:
                if not _remove_oldest_leaf(database, f"owner = ({LARGEST_OWNER}) AND id != ?", record.id):
                    raise too_large(bounds)

    def _sweep(self, database: Connection) -> bool:
        now = self._bounds.clock()
        with transaction(database, write=True):
            more = all(_remove_oldest_leaf(database, "expires_at <= ?", now) for _ in range(SWEEP_BATCH))
        if not more:  # Until this, erased text lives on in the log, and in the file's older pages.
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return more


def _charge(database: Connection, owner: str, size: int) -> None:
    database.execute("INSERT OR IGNORE INTO owners VALUES (?, 0)", (owner,))
    database.execute("UPDATE owners SET size = size + ? WHERE owner = ?", (size, owner))


def _file_size(database: Connection) -> int:
    """As it will be after the commit, which gives free pages back."""
    pages = pragma(database, "page_count") - pragma(database, "freelist_count")
    return pages * pragma(database, "page_size")


def _delete(database: Connection, owner: str, record_id: str) -> bool:
    with transaction(database, write=True):
        return _remove_first(database, "id = ? AND owner = ?", record_id, owner)


def _remove_oldest_leaf(database: Connection, condition: str, value: object) -> bool:
    return _remove_first(database, f"children = 0 AND {condition} ORDER BY expires_at", value)


def _remove_first(database: Connection, where: str, *values: object) -> bool:
    row = database.execute(
        f"SELECT id, parent, owner, size FROM responses WHERE {where} LIMIT 1", values
    ).fetchone()
    if row:
        database.execute("DELETE FROM responses WHERE id = ?", row[:1])
        database.execute("DELETE FROM contents WHERE id = ?", row[:1])
        database.execute("UPDATE responses SET children = children - 1 WHERE id = ? AND owner = ?", row[1:3])
        _charge(database, row[2], -row[3])
    return row is not None
