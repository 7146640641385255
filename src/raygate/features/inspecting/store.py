"""Finds the jobs that `diff` compares: a job's last success, and a group's members."""

from sqlalchemy import select

from raygate.domain.jobs.records import Job
from raygate.domain.states import JobState
from raygate.features.schedules import store as schedules
from raygate.store.db.database import Tx
from raygate.store.db.tables import jobs
from raygate.store.jobs.jobs import by_id, get, read_all

_SEARCHED = 10_000


def last_success(tx: Tx, job: Job) -> Job | None:
    """Return the latest earlier job that succeeded with the same schedule, or else program, or else command."""
    if (seq := schedules.last_success_before(tx, job.root or job.seq)) and (scheduled := get(tx, seq)):
        root = get(tx, job.root) if job.root else job
        # For a member of a group, the member in the same place.
        if root and (alike_job := by_id(tx, job.project, scheduled.id + job.id.removeprefix(root.id))):
            return alike_job
    earlier = (jobs.c.project == job.project, jobs.c.state == JobState.SUCCEEDED, jobs.c.seq < job.seq)
    recent = select(jobs.c.seq, jobs.c.program, jobs.c.command).where(*earlier)
    found = recent.order_by(jobs.c.seq.desc()).limit(_SEARCHED).subquery()
    if job.program:
        alike = found.c.program.startswith(job.program.rpartition("@")[0] + "@", autoescape=True)
    else:
        alike = found.c.command == job.command
    seq = tx.execute(select(found.c.seq).where(alike).order_by(found.c.seq.desc()).limit(1)).scalar()
    return None if seq is None else get(tx, seq)


def members_of(tx: Tx, group: Job, limit: int) -> list[Job]:
    query = select(jobs).where(jobs.c.parent == group.seq).order_by(jobs.c.array_index, jobs.c.seq).limit(limit)
    return read_all(tx.execute(query))
