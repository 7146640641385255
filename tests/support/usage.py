"""The usage ledger, and what the API's attempts say that it should hold."""

from raygate.services.clock import moment
from tests.support.rows import rows_of


def ledger(gateway):
    """By job id and attempt."""
    rows = rows_of(gateway, "usage")
    entries = {
        (row["job_id"], row["attempt"]): {
            name: moment(value) if name.endswith("_at") else value
            for name, value in row.items()
            if name not in ("id", "job_id", "attempt", "cost")
        }
        for row in rows
    }
    assert len(entries) == len(rows), "an attempt is in the ledger twice"
    return entries


def ended_attempts(gateway):
    """In the form of `ledger`."""
    entries = {}
    for job in gateway.client().jobs(all_projects=True):
        of_job = {
            "project": job.project,
            "user": job.user,
            "queue": job.queue,
            "metadata": job.spec.get("metadata", {}),
        }
        queued_at = job.created_at
        for attempt in gateway.client(project=job.project).job(job.id).attempts():
            if attempt.ended_at:
                names = ("flavor", "charge", "admitted_at", "started_at", "ended_at", "cause")
                own = {name: getattr(attempt, name) for name in names}
                entries[job.id, attempt.number] = of_job | own | {"queued_at": queued_at}
            queued_at = attempt.ended_at
    return entries
