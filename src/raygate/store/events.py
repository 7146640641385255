"""What has happened to jobs, in order."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, select

from raygate.domain.jobs import Job
from raygate.store.database import Tx
from raygate.store.tables import events

log = logging.getLogger(__name__)

_ADD = events.insert()


def append(tx: Tx, job: Job, type: str, message: str) -> None:  # noqa: A002
    """`job` is as the event leaves it."""
    if type != "removed":
        event = {"job": job.seq, "at": time.time(), "state": job.state, "attempt": job.attempts, "message": message}
        tx.execute(_ADD, event)
    fields = {"project": job.project, "job": job.id, "state": job.state, "attempt": job.attempts}
    tx.after_commit(lambda: log.info("%s", message, extra=fields))


def of_job(tx: Tx, seq: int) -> Sequence[Row[*tuple[Any, ...]]]:
    return tx.execute(select(events).where(events.c.job == seq).order_by(events.c.id)).all()
