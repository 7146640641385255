"""The usage ledger: one row for each ended attempt. It is priced once, and never removed."""

from sqlalchemy import bindparam, select

from raygate.domain.jobs.records import Attempt, Job
from raygate.store.database import Tx
from raygate.store.tables import attempts, usage

_ADD = usage.insert()
_END_OF = select(attempts.c.ended_at).where(
    attempts.c.job == bindparam("job"), attempts.c.number == bindparam("number")
)


def record(tx: Tx, job: Job, attempt: Attempt, queued_at: float | None = None) -> None:
    """Add an ended attempt, in the transaction that ends it."""
    previous = {"job": job.seq, "number": attempt.number - 1}
    row = {
        "project": job.project,
        "user": job.user,
        "job_id": job.id,
        "attempt": attempt.number,
        "queue": attempt.queue,
        "flavor": attempt.flavor,
        "charge": attempt.charge,
        "metadata": job.submitted.get("metadata", {}),
        "queued_at": queued_at
        or (job.created_at if attempt.number == 1 else tx.execute(_END_OF, previous).scalar_one()),
        "admitted_at": attempt.admitted_at,
        "started_at": attempt.started_at,
        "ended_at": attempt.ended_at,
        "cause": attempt.cause,
    }
    tx.execute(_ADD, row)
