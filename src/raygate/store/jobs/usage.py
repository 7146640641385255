"""The usage ledger: one row for each ended attempt. A row is priced once, and never removed."""

from sqlalchemy import bindparam, select

from raygate.domain.jobs.records import Attempt, Job
from raygate.store.db.database import Tx
from raygate.store.db.tables import attempts, usage

_ADD = usage.insert()
_END_OF = select(attempts.c.ended_at).where(
    attempts.c.job == bindparam("job"), attempts.c.number == bindparam("number")
)


def record(tx: Tx, job: Job, attempt: Attempt) -> None:
    """Add an ended attempt to the ledger, in the transaction that ends it.

    `job` is the job as it was while the attempt ran.
    """
    if attempt.number == 1:
        queued_at = max(job.created_at, job.not_before if job.not_before <= attempt.admitted_at else 0)
    else:
        queued_at = tx.execute(_END_OF, {"job": job.seq, "number": attempt.number - 1}).scalar_one()
    times = {name: getattr(attempt, name) for name in ("admitted_at", "started_at", "ended_at")}
    tx.execute(_ADD, _row(job, attempt) | times | {"attempt": attempt.number, "queued_at": queued_at})


def record_kept_cluster(tx: Tx, job: Job, attempt: Attempt, until: float) -> None:
    """Add to the ledger the time for which a failed attempt's cluster was kept, as attempt number 0."""
    times = dict.fromkeys(("queued_at", "admitted_at", "started_at"), attempt.ended_at)
    tx.execute(_ADD, _row(job, attempt) | times | {"attempt": 0, "ended_at": until})


def _row(job: Job, attempt: Attempt) -> dict[str, object]:
    return {
        "project": job.project,
        "user": job.user,
        "job_id": job.id,
        "queue": attempt.queue,
        "flavor": attempt.flavor,
        "charge": attempt.charge,
        "metadata": job.submitted.get("metadata", {}),
        "cause": attempt.cause,
    }
