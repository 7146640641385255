"""Committing changes on worker threads, in the way that suits each database."""

import asyncio
import itertools
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

from sqlalchemy import Connection, Engine, exc

Change = Callable[[Connection], Any]
Committed = Callable[[Any], None]
"""Called on the event loop with the change's result, even if its caller has stopped waiting."""

_LARGEST_GROUP = 100
_TRIES = 4
# A deadlock, and a unique or a foreign key that a concurrent transaction has just added or removed.
_RACES = ("40P01", "23505", "23503")


@dataclass
class _Write:
    change: Change
    committed: Committed
    answer: asyncio.Future[Any]
    result: Any = None
    error: BaseException | None = None


class SqliteWriter:
    """Group commit: changes that arrive during one commit share the next. Each has its own savepoint."""

    THREADS = 1

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.threads = ThreadPoolExecutor(self.THREADS, "database-write")
        self._waiting: deque[_Write] = deque()
        self._draining: asyncio.Task[None] | None = None

    async def write(self, change: Change, committed: Committed) -> Any:
        write = _Write(change, committed, asyncio.get_running_loop().create_future())
        self._waiting.append(write)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await write.answer

    async def _drain(self) -> None:
        while self._waiting:
            group = [self._waiting.popleft() for _ in range(min(len(self._waiting), _LARGEST_GROUP))]
            try:
                await asyncio.get_running_loop().run_in_executor(self.threads, self._commit, group)
            except Exception as error:
                # Also those that were refused, perhaps because of a change that is now undone.
                for write in group:
                    write.error = error
            for write in group:
                if write.error is None:
                    write.committed(write.result)
                if write.answer.cancelled():
                    continue
                if write.error is None:
                    write.answer.set_result(write.result)
                else:
                    write.answer.set_exception(write.error)

    def _commit(self, group: list[_Write]) -> None:
        with self._engine.begin() as connection:
            driver = cast(sqlite3.Connection, connection.connection.driver_connection)
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            for write in group:
                # Not released, since the commit does that, and a rollback goes to the latest of the name.
                driver.execute("SAVEPOINT change")
                try:
                    write.result = write.change(connection)
                except Exception as error:
                    if not driver.in_transaction:  # A full disk, for one, undoes the whole transaction.
                        raise
                    write.error = error
                    connection.exec_driver_sql("ROLLBACK TO change")


class PostgresWriter:
    """A transaction for each change, several at once. One that loses a race is run again."""

    THREADS = 8
    """The most that one project's requests hold."""

    def __init__(self, engine: Engine, timeout: float, threads: ThreadPoolExecutor) -> None:
        self._engine = engine
        self._timeout = timeout
        self.threads = threads

    async def write(self, change: Change, committed: Committed) -> Any:
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + self._timeout

        def run() -> Any:
            result = self._commit(change, deadline)
            loop.call_soon_threadsafe(committed, result)
            return result

        # Not wait_for, which in Python 3.11 drops a cancellation that comes together with the result.
        async with asyncio.timeout(self._timeout):
            return await loop.run_in_executor(self.threads, run)

    def _commit(self, change: Change, deadline: float) -> Any:
        for tries in itertools.count(1):
            begun = False
            try:
                with self._engine.begin() as connection:
                    connection.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
                    begun = True
                    result = change(connection)
                    # Its caller has been told that it failed, and may since have acted on that.
                    if time.monotonic() >= deadline:
                        raise TimeoutError
                    return result
            except exc.DBAPIError as error:
                was_stale = error.connection_invalidated and not begun
                if tries == _TRIES or not (was_stale or getattr(error.orig, "sqlstate", None) in _RACES):
                    raise
        raise AssertionError
