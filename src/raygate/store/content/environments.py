"""The Python packages that jobs got or must get, and the jobs that wait for an environment's build."""

from sqlalchemy import literal_column, select

from raygate.domain.jobs.records import UNTIL_BUILT
from raygate.store.db.database import Tx
from raygate.store.db.tables import job_values, jobs

# Spelt out, because a partial index is not used for a bound value.
_BUILDING = select(jobs.c.seq).where(
    jobs.c.state == literal_column("'queued'"), jobs.c.not_before == literal_column(str(UNTIL_BUILT))
)


def building(tx: Tx) -> list[int]:
    """Return the numbers of the jobs that wait for their environment to be built."""
    return sorted(tx.execute(_BUILDING).scalars())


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
