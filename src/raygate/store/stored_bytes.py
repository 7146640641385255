"""How many bytes a project keeps in the blob store."""

import zlib

from sqlalchemy import func, select

from raygate.store.database import Tx
from raygate.store.tables import files, jobs, logs, packages


def lock(tx: Tx, project: str) -> None:
    """Hold back the project's other uploads until this transaction ends."""
    tx.advisory_lock(zlib.crc32(f"stored bytes {project}".encode()))


def of_uploads(tx: Tx, project: str) -> dict[str, int]:
    sums = {table.name: select(func.sum(table.c.size)).where(table.c.project == project) for table in (files, packages)}
    return {name: int(tx.execute(query).scalar() or 0) for name, query in sums.items()}


def of_logs(tx: Tx, project: str) -> int:
    kept = func.sum(logs.c.size - (logs.c.gap_end - logs.c.gap_start))
    return int(tx.execute(select(kept).join_from(logs, jobs).where(jobs.c.project == project)).scalar() or 0)
