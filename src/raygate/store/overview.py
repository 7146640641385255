"""Counts and short lists that only the pages need. Their cost follows the jobs that have not ended, not the history."""

from collections.abc import Collection

from sqlalchemy import func, select

from raygate.domain.jobs.records import Job
from raygate.domain.states import JobState
from raygate.store.database import Tx
from raygate.store.jobs import read_all
from raygate.store.tables import jobs
from raygate.store.waiting import IS_QUEUED

_UNENDED = [state for state in JobState if not state.ended]


def count_unended(tx: Tx, projects: Collection[str]) -> dict[JobState, int]:
    query = select(jobs.c.state, func.count()).where(jobs.c.project.in_(projects), jobs.c.state.in_(_UNENDED))
    return {row[0]: row[1] for row in tx.execute(query.where(jobs.c.root.is_(None)).group_by(jobs.c.state))}


def first_waiting(tx: Tx, queue: str, project: str | None, limit: int) -> list[Job]:
    query = select(jobs.c.seq).where(IS_QUEUED, jobs.c.queue == queue)
    if project is not None:
        query = query.where(jobs.c.project == project)
    in_order = (jobs.c.priority.desc(), jobs.c.seq)
    first = query.order_by(*in_order).limit(limit)
    return read_all(tx.execute(select(jobs).where(jobs.c.seq.in_(first)).order_by(*in_order)))
