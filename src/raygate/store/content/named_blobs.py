"""Lists every row that refers to a blob: files, packages, logs and the trash."""

from collections.abc import Iterator

from sqlalchemy import select

from raygate.domain.jobs.logs import LogRecord
from raygate.store.content.files import File
from raygate.store.content.packages import Package
from raygate.store.db import tables
from raygate.store.db.database import Tx


def files(tx: Tx) -> Iterator[File]:
    return (File(**row) for row in tx.execute(select(tables.files)).mappings())


def packages(tx: Tx) -> Iterator[Package]:
    return (Package(**row) for row in tx.execute(select(tables.packages)).mappings())


def logs(tx: Tx) -> Iterator[tuple[str, str, LogRecord]]:
    """Yield (project, job id, record) for every log."""
    query = select(*tables.jobs.c["project", "id"], tables.logs).join_from(tables.logs, tables.jobs)
    for project, job_id, *fields in tx.execute(query):
        yield project, job_id, LogRecord(**dict(zip(tables.logs.c.keys(), fields, strict=True)))


def trash(tx: Tx) -> list[str]:
    """List the prefixes of the blobs that are being uploaded, or are to be deleted."""
    return list(tx.execute(select(tables.trash.c.prefix)).scalars())
