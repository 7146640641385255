"""The jobs that are stopped if nobody watches them, each with a counter of its user's requests."""

from typing import NamedTuple

from sqlalchemy import delete, select, update

from raygate.store.db.database import Tx
from raygate.store.db.tables import jobs, watched_jobs

TOPIC = "watched"


class Watched(NamedTuple):
    """A job that is stopped once its `heartbeat` counter has stood still for its timeout."""

    job: int
    timeout: float
    heartbeat: int
    ended_at: float | None


def add(tx: Tx, seq: int, timeout: float) -> None:
    """Register a job that is to be stopped after this many seconds without a request from its user."""
    tx.execute(watched_jobs.insert(), {"job": seq, "patience": timeout, "heartbeat": 0})
    tx.notify(TOPIC)


def beat(tx: Tx, seq: int) -> None:
    """Raise a watched job's heartbeat, to record that its user has asked about it."""
    tx.execute(update(watched_jobs).where(watched_jobs.c.job == seq).values(heartbeat=watched_jobs.c.heartbeat + 1))


def every(tx: Tx) -> list[Watched]:
    """List all watched jobs, with the time at which each ended, if it has."""
    return [Watched(*row) for row in tx.execute(select(watched_jobs, jobs.c.ended_at).join(jobs))]


def remove(tx: Tx, seen: Watched) -> bool:
    """Stop watching a job unless its heartbeat has moved since `seen`, and return whether its row was deleted."""
    unchanged = delete(watched_jobs).where(watched_jobs.c.job == seen.job, watched_jobs.c.heartbeat == seen.heartbeat)
    return bool(tx.execute(unchanged).rowcount)
