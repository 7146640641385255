"""The ledger of what ended attempts have used."""

from raygate.domain.jobs import Attempt, Job
from raygate.store.database import Tx


def record(tx: Tx, job: Job, attempt: Attempt) -> None:
    """`attempt` has just ended, and `job` is as that leaves it."""
