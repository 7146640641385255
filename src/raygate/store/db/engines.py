"""Creates the engines for SQLite and PostgreSQL. Both are left in autocommit; a write begins its own transaction."""

import re
import sqlite3
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event, exc, make_url

from raygate.domain.errors import Invalid, missing_extra

_POSTGRES_TIMEOUTS: dict[str, Any] = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
_OLDEST_SQLITE = (3, 35)  # The first with RETURNING.
_SQLITE_SETTINGS = "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON; PRAGMA temp_store=MEMORY"
# No message repeats any part of the URL, since that part may be a piece of the password.
_NOT_A_URL = "the database must be a URL like postgresql://USER:PASSWORD@HOST/NAME; leave it out for SQLite"
_AMBIGUOUS = "the database's URL is ambiguous; in a password or a parameter, write @ as %40, & as %26 and % as %25"


def sqlite_engine(path: Path, connections: int) -> Engine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise Invalid(
            f"this Python has SQLite {sqlite3.sqlite_version}, and Raygate needs 3.35 or later; "
            "install Raygate in a Python from uv or conda-forge, or use PostgreSQL with --database"
        )
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"isolation_level": None, "timeout": 10},
        pool_size=connections,
        pool_use_lifo=True,  # Each connection has a page cache of its own.
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: object) -> None:
        connection.executescript(_SQLITE_SETTINGS)
        connection.create_function("unicode_lower", 1, lambda text: text and text.lower(), deterministic=True)

    return engine


def postgres_engine(location: str, connections: int) -> Engine:
    try:
        engine = create_engine(
            _postgres_url(location).set(drivername="postgresql+psycopg"),
            connect_args=_POSTGRES_TIMEOUTS,
            isolation_level="AUTOCOMMIT",
            pool_size=connections,
            hide_parameters=True,
        )
    except ImportError:
        raise missing_extra("postgres", "PostgreSQL") from None
    except (exc.ArgumentError, ValueError):
        raise Invalid(_NOT_A_URL) from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        # A replica that freezes inside a transaction must not keep its locks from the next leader.
        connection.execute("SET idle_in_transaction_session_timeout = '5s'")

    return engine


def connection_parameters(engine: Engine) -> dict[str, Any]:
    """Return the keywords with which psycopg connects to the same place as the engine does."""
    _, parameters = engine.dialect.create_connect_args(engine.url)
    return {name: value for name, value in parameters.items() if name != "context"} | _POSTGRES_TIMEOUTS


def _postgres_url(location: str) -> URL:
    """Parse a PostgreSQL URL, and refuse one in which a piece of the password could be read as another part.

    Error messages quote those other parts.
    """
    from psycopg.pq import Conninfo

    login, _, _ = location.rpartition("@")
    if re.search(r"://[^:/]*[:/].*@|[?&]\w*password=", login, re.DOTALL):
        raise Invalid(_AMBIGUOUS)
    url = make_url(location)
    # `encode` also checks that it is text: an environment variable may contain any bytes.
    if url.get_backend_name() not in ("postgres", "postgresql") or re.search(rb"\0|%00", location.encode()):
        raise Invalid(_NOT_A_URL)
    unknown = url.query.keys() - {option.keyword.decode() for option in Conninfo.get_defaults()}
    if "&" in (url.host or "") or (unknown and any(name.endswith("password") for name in url.query)):
        raise Invalid(_AMBIGUOUS)
    return url
