"""Checks whether a project that has left the configuration still has jobs."""

from sqlalchemy import select

from raygate.store.db.database import Tx
from raygate.store.db.tables import jobs


def has_jobs(tx: Tx, project: str) -> bool:
    return tx.execute(select(jobs.c.seq).where(jobs.c.project == project).limit(1)).first() is not None
