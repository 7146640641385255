"""Copies every row from one database to another. Each may be SQLite or PostgreSQL."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, Table, func, select, text, tuple_

from raygate.store.db.database import Tx
from raygate.store.db.tables import events, jobs, metadata

_BATCH = 500


def copy_rows(source: Tx, target: Tx) -> dict[str, int]:
    """Copy all rows into an empty database of the same format, and return the number of rows by table."""
    counts = dict.fromkeys(metadata.tables, 0)
    for table in metadata.sorted_tables:
        rows = _following(source, table, None)
        while rows:
            target.execute(table.insert(), [row._asdict() for row in rows])
            counts[table.name] += len(rows)
            rows = _following(source, table, rows[-1])
        _continue_numbering(target, table)
    _skip_removed_jobs(target)
    return counts


def _following(tx: Tx, table: Table, last: Row[*tuple[Any, ...]] | None) -> Sequence[Row[*tuple[Any, ...]]]:
    """Return the next batch of a table's rows after `last`, in order of primary key."""
    query = select(table).order_by(*table.primary_key).limit(_BATCH)
    if last is not None:
        query = query.where(tuple_(*table.primary_key) > tuple(last._mapping[column] for column in table.primary_key))
    return tx.execute(query).all()


def _continue_numbering(tx: Tx, table: Table) -> None:
    """Advance a table's PostgreSQL sequence past the copied rows. SQLite does so by itself."""
    serial = table.autoincrement_column
    if serial is not None and tx.connection.dialect.name == "postgresql":
        tx.execute(select(func.setval(func.pg_get_serial_sequence(table.name, serial.name), func.max(serial))))


def _skip_removed_jobs(tx: Tx) -> None:
    """Advance the job numbers past removed jobs whose events remain, so that no new job inherits those."""
    last = max(tx.execute(select(func.max(column))).scalar() or 0 for column in (jobs.c.seq, events.c.job))
    if not last:
        return
    if tx.connection.dialect.name == "postgresql":
        tx.execute(select(func.setval(func.pg_get_serial_sequence("jobs", "seq"), last)))
    else:
        tx.execute(text("DELETE FROM sqlite_sequence WHERE name = 'jobs'"))
        tx.execute(text("INSERT INTO sqlite_sequence VALUES ('jobs', :last)"), {"last": last})
