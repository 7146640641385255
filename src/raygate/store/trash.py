"""Blobs to delete. They are listed in the transaction that drops their rows, so an outage leaks none."""

from sqlalchemy import delete, select

from raygate.store import signals
from raygate.store.database import Tx
from raygate.store.tables import trash


def add(tx: Tx, prefix: str) -> None:
    tx.upsert(trash, prefix=prefix)
    tx.notify(signals.CLEANUP)


def some(tx: Tx, limit: int) -> list[str]:
    return list(tx.execute(select(trash.c.prefix).limit(limit)).scalars())


def remove(tx: Tx, prefixes: list[str]) -> None:
    tx.execute(delete(trash).where(trash.c.prefix.in_(prefixes)))
