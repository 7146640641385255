"""One job's history: its events, including those that have left the stream."""

from collections.abc import Sequence

from sqlalchemy import bindparam, func, select

from raygate.domain.jobs.records import Job
from raygate.store.db.database import Tx
from raygate.store.db.tables import events
from raygate.store.jobs.events import EventRow, append

_MOST_ALIKE = 100
_COUNT_ALIKE = select(func.count()).where(*(events.c[name] == bindparam(name) for name in ("job", "attempt", "type")))


def append_capped(tx: Tx, job: Job, type: str, message: str) -> None:  # noqa: A002
    """Record an event that may recur without end, unless the job's attempt already has too many of its type."""
    alike = tx.execute(_COUNT_ALIKE, {"job": job.seq, "attempt": job.attempts, "type": type}).scalar_one()
    if alike < _MOST_ALIKE:
        is_last = alike + 1 == _MOST_ALIKE
        append(tx, job, type, message + f" (this attempt's further `{type}` events are not recorded)" * is_last)


def page(tx: Tx, seq: int, offset: int, limit: int) -> Sequence[EventRow]:
    """Return some of a job's events, oldest first."""
    return tx.execute(select(events).where(events.c.job == seq).order_by(events.c.id).offset(offset).limit(limit)).all()


def count(tx: Tx, seq: int) -> int:
    """Count a job's events."""
    return int(tx.execute(select(func.count()).where(events.c.job == seq)).scalar_one())
