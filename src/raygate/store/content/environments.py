"""The Python packages that jobs got or must get, and the jobs that wait for an environment's build."""

from sqlalchemy import select

from raygate.store.db.database import Tx
from raygate.store.db.tables import job_values


def set_packages(tx: Tx, seq: int, packages: list[str]) -> None:
    tx.upsert(job_values, job=seq, packages=packages)


def packages(tx: Tx, seq: int) -> list[str]:
    """Return the Python packages that the job got when it last started."""
    return tx.execute(select(job_values.c.packages).where(job_values.c.job == seq)).scalar() or []


def set_pins(tx: Tx, seq: int, pins: list[str]) -> None:
    tx.upsert(job_values, job=seq, pins=pins)


def pins(tx: Tx, seq: int) -> list[str]:
    """Return the package versions that the job must get, if it is an exact rerun."""
    return tx.execute(select(job_values.c.pins).where(job_values.c.job == seq)).scalar() or []
