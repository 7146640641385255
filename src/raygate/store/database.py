"""Runs each whole transaction on a worker thread, so that none can span a network call."""

import asyncio
import copy
import logging
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import (
    URL,
    Connection,
    CursorResult,
    Engine,
    Executable,
    Table,
    create_engine,
    event,
    exc,
    func,
    make_url,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

from raygate.domain.errors import Invalid, Unavailable, missing_extra
from raygate.store import tables
from raygate.store.signals import Signals

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

Rows = CursorResult[*tuple[Any, ...]]

_READERS = 4
_POSTGRES_WRITERS = 8
_CURRENT_TERM = select(tables.gateway.c.term).with_for_update(read=True, key_share=True)


class Deposed(Exception):
    """Another replica has become the leader."""


class Tx:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.topics: set[str] = set()
        self.callbacks: list[Callable[[], object]] = []

    def execute(
        self, statement: Executable, values: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    ) -> Rows:
        return self.connection.execute(statement, values)

    def notify(self, *topics: str) -> None:
        """Wake the topics' listeners once this transaction has committed."""
        self.topics.update(topics)

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Call it on the event loop once this transaction has committed. Its failure is only logged."""
        self.callbacks.append(callback)

    def inserting(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An INSERT that can be told what to do on a conflict."""
        return sqlite.insert(table) if self.connection.dialect.name == "sqlite" else postgresql.insert(table)

    def upsert(self, table: Table, **values: Any) -> None:
        statement = self.inserting(table).values(values)
        self.execute(statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=values))

    def take_turns(self, key: int) -> None:
        """Wait until no other transaction holds `key`. On SQLite, writers take turns already."""
        if self.connection.dialect.name == "postgresql":
            self.execute(select(func.pg_advisory_xact_lock(key)))


class Database:
    def __init__(self, location: Path | str) -> None:
        """`location` is a SQLite file, or a PostgreSQL URL."""
        self.signals = Signals()
        self.shared = isinstance(location, str)
        """Whether other replicas may be using it."""
        self._engine = _postgres(location) if isinstance(location, str) else _sqlite(location)
        self._readers = ThreadPoolExecutor(_READERS, "database-read")
        self._writers = ThreadPoolExecutor(_POSTGRES_WRITERS if self.shared else 1, "database-write")
        self._term: int | None = None
        self._broadcast = None
        if self.shared:
            from raygate.store.broadcast import Broadcast

            url = self._engine.url.set(drivername="postgresql").render_as_string(hide_password=False)
            self._broadcast = Broadcast(url, self.signals)

    def fenced(self, term: int) -> Self:
        """The same database, where every write raises Deposed once `term` is over."""
        fenced = copy.copy(self)
        fenced._term = term
        return fenced

    async def read(self, query: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            with self._engine.connect() as connection:
                return query(Tx(connection), *args, **kwargs)

        return await self._on(self._readers, run)

    async def write(self, change: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns once the change is on disk. An exception undoes all of it."""
        loop = asyncio.get_running_loop()

        def run() -> T:
            with self._engine.begin() as connection:
                if not self.shared:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                if self._term is not None and connection.scalar(_CURRENT_TERM) != self._term:
                    raise Deposed
                tx = Tx(connection)
                result = change(tx, *args, **kwargs)
            if tx.topics or tx.callbacks:
                loop.call_soon_threadsafe(self._announce, tx)
            return result

        return await self._on(self._writers, run)

    def notify(self, topics: Iterable[str]) -> None:
        """Wake the topics' listeners on every replica."""
        self.signals.deliver(topics)
        if self._broadcast:
            self._broadcast.send(topics)

    async def relay_signals(self) -> None:
        if self._broadcast:
            await self._broadcast.run()

    def close(self) -> None:
        self._writers.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        self._engine.dispose()

    def _announce(self, tx: Tx) -> None:
        self.notify(tx.topics)
        for callback in tx.callbacks:
            try:
                callback()
            except Exception:
                log.exception("a step after a commit failed")

    async def _on(self, threads: ThreadPoolExecutor, run: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, run)
        except (exc.OperationalError, exc.InterfaceError, exc.InternalError) as error:
            log.warning("the database is unavailable: %s", str(error.orig).partition("\n")[0])
            raise Unavailable("the gateway's database is unavailable or full; try again shortly") from error


def _sqlite(path: Path) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"isolation_level": None, "timeout": 10},
        pool_size=_READERS + 1,
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: object) -> None:
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")

    return engine


def _postgres(location: str) -> Engine:
    try:
        url = make_url(location)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise Invalid("the database must be a URL like postgresql://USER:PASSWORD@HOST/NAME; leave it out for SQLite")
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={"connect_timeout": 5, "tcp_user_timeout": 10_000},
            pool_size=_READERS + _POSTGRES_WRITERS,
            hide_parameters=True,
        )
    except ImportError:
        raise missing_extra("postgres", "PostgreSQL") from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        # A replica that freezes inside a transaction must not keep its locks from the next leader.
        connection.execute("SET idle_in_transaction_session_timeout = '5s'")
        connection.commit()

    return engine
