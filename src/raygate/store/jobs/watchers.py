"""The jobs that are stopped if nobody watches them, and how often each one's user has asked for it."""

from typing import NamedTuple

from sqlalchemy import delete, select, update

from raygate.store.db.database import Tx
from raygate.store.db.tables import jobs, watched_jobs

TOPIC = "watched"


class Watched(NamedTuple):
    job: int
    patience: float
    heartbeat: int
    ended_at: float | None


def add(tx: Tx, seq: int, patience: float) -> None:
    tx.execute(watched_jobs.insert(), {"job": seq, "patience": patience, "heartbeat": 0})
    tx.notify(TOPIC)


def beat(tx: Tx, seq: int) -> None:
    tx.execute(update(watched_jobs).where(watched_jobs.c.job == seq).values(heartbeat=watched_jobs.c.heartbeat + 1))


def every(tx: Tx) -> list[Watched]:
    return [Watched(*row) for row in tx.execute(select(watched_jobs, jobs.c.ended_at).join(jobs))]


def remove(tx: Tx, seen: Watched) -> bool:
    """Remove the row unless its heartbeat has moved since `seen`, and return whether it went."""
    unchanged = delete(watched_jobs).where(watched_jobs.c.job == seen.job, watched_jobs.c.heartbeat == seen.heartbeat)
    return bool(tx.execute(unchanged).rowcount)
