"""Stores the estimated start times of waiting jobs, and reads the past runs that they are based on."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from sqlalchemy import delete, func, select

from raygate.scheduler.estimates import Expected
from raygate.store.db.database import Tx
from raygate.store.db.tables import attempts, estimates, jobs

Likeness = tuple[str, str | None, str, str | None]
"""The project, program, command and step of a job. Jobs count as similar if all four are equal."""

_LIKENESS = (jobs.c.project, jobs.c.program, func.substr(jobs.c.command, 1, 500), jobs.c.step)
_RUNS_READ = 5000


def of(tx: Tx, seqs: Collection[int] | None = None) -> dict[int, Expected]:
    """Return the estimated start times of these jobs, or of all that have one, by job number."""
    query = select(estimates) if seqs is None else select(estimates).where(estimates.c.job.in_(seqs))
    return {job: Expected(at, basis) for job, at, basis in tx.execute(query)}


def replace_all(tx: Tx, starts: Mapping[int, Expected]) -> None:
    """Replace all stored estimates with these start times, which are by job number."""
    tx.execute(delete(estimates))
    if starts:
        tx.execute(estimates.insert(), [{"job": job, "at": at, "basis": basis} for job, (at, basis) in starts.items()])


def likeness(tx: Tx, seqs: Collection[int]) -> dict[int, Likeness]:
    """Return, by job number, the key under which `past_runs` lists the runs that are similar to each job."""
    rows = tx.execute(select(jobs.c.seq, *_LIKENESS).where(jobs.c.seq.in_(seqs)))
    return {seq: (project, program, command, step) for seq, project, program, command, step in rows}


def past_runs(tx: Tx) -> dict[Likeness, list[float]]:
    """Return how many seconds recent successful attempts occupied quota, grouped by similar jobs, newest first."""
    latest = select(*attempts.c["job", "admitted_at", "ended_at", "cause"]).where(attempts.c.ended_at.is_not(None))
    ended = latest.order_by(attempts.c.ended_at.desc()).limit(_RUNS_READ).subquery()
    query = select(ended.c.ended_at - ended.c.admitted_at, *_LIKENESS).join(jobs, jobs.c.seq == ended.c.job)
    found = defaultdict(list)
    for seconds, *like in tx.execute(query.where(ended.c.cause.is_(None)).order_by(ended.c.ended_at.desc())):
        found[like[0], like[1], like[2], like[3]].append(seconds)
    return found
