"""Holds: failed jobs whose clusters are kept for `exec`. Each goes on being charged as its last attempt was."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import CompoundSelect, Row, bindparam, delete, func, or_, select, tuple_, union_all

from raygate.domain.states import ClusterState
from raygate.store.db.database import Tx
from raygate.store.db.tables import attempts, clusters, holds, jobs

_ITS_ATTEMPT = (attempts.c.job == holds.c.job) & (attempts.c.number == holds.c.attempt)
# Not a join, for which SQLite would go through every attempt that there has ever been.
_IS_HELD = tuple_(attempts.c.job, attempts.c.number).in_(select(holds.c.job, holds.c.attempt))
_ON_CLUSTER = select(attempts.c.job).where(_IS_HELD, attempts.c.cluster == bindparam("cluster")).limit(1)
_DUE = (
    select(holds.c.job, holds.c.until)
    .outerjoin(attempts, _ITS_ATTEMPT)
    .outerjoin(clusters, clusters.c.name == attempts.c.cluster)
    .where(or_(holds.c.until <= bindparam("now"), clusters.c.name.is_(None), clusters.c.state == ClusterState.DELETING))
)


class Hold(NamedTuple):
    job: int
    attempt: int
    until: float
    sealed: str | None
    """The variables that Raygate gave the attempt, encrypted, so that what `exec` prints can be masked."""


def add(tx: Tx, hold: Hold) -> None:
    tx.execute(holds.insert(), hold._asdict())


def get(tx: Tx, seq: int) -> Hold | None:
    row = tx.execute(select(holds).where(holds.c.job == seq)).first()
    return Hold(**row._asdict()) if row else None


def remove(tx: Tx, seq: int) -> bool:
    return bool(tx.execute(delete(holds).where(holds.c.job == seq)).rowcount)


def live_or_held(tx: Tx, *columns: str, queues: Collection[str] | None = None) -> Sequence[Row[*tuple[Any, ...]]]:
    """Return the named columns of every attempt that is charged: those that have not ended, and those of holds."""
    return tx.execute(_charged(columns, by_queue=queues is not None), {"queues": list(queues or ())}).all()


@functools.cache
def _charged(columns: tuple[str, ...], *, by_queue: bool) -> CompoundSelect[*tuple[Any, ...]]:
    wanted = select(*attempts.c[columns])
    if by_queue:
        # Not the bare column, whose index would lead through all the attempts that the queue ever had.
        wanted = wanted.where(attempts.c.queue.concat("").in_(bindparam("queues", expanding=True)))
    # One statement, so that an attempt which becomes a hold meanwhile is seen once.
    return union_all(wanted.where(attempts.c.ended_at.is_(None)), wanted.where(_IS_HELD))


def count_charged(tx: Tx, cluster: str) -> int:
    """Count the cluster's attempts that have not ended, and those of its holds."""
    on_it = select(attempts.c.id).where(attempts.c.cluster == cluster)
    charged = union_all(on_it.where(attempts.c.ended_at.is_(None)), on_it.where(_IS_HELD))
    return int(tx.execute(select(func.count()).select_from(charged.subquery())).scalar_one())


def of_members(tx: Tx, group: int) -> list[int]:
    """Return the members of a group, at any depth, that have a hold."""
    query = select(holds.c.job).join(jobs, jobs.c.seq == holds.c.job).order_by(holds.c.job)
    return list(tx.execute(query.where(or_(jobs.c.parent == group, jobs.c.root == group))).scalars())


def any_on_cluster(tx: Tx, name: str) -> bool:
    return tx.execute(_ON_CLUSTER, {"cluster": name}).first() is not None


def due(tx: Tx, now: float) -> dict[int, bool]:
    """Return, by job, the holds that must end: True if their time is up, and False if their cluster is going."""
    return {job: until <= now for job, until in tx.execute(_DUE, {"now": now})}
