"""Projects' files. Each upload is a blob of its own, so a reader never sees half of a new one."""

import sys
import zlib
from dataclasses import asdict, dataclass

from sqlalchemy import delete, or_, select

from raygate.domain.views import Page
from raygate.store.content import trash
from raygate.store.db import pages
from raygate.store.db.database import Tx
from raygate.store.db.tables import files, jobs


@dataclass(frozen=True, kw_only=True)
class File:
    """The record of a project's file. Its content is in the blob store."""

    project: str
    name: str
    key: str
    size: int
    updated_by: str
    updated_at: float
    job: int | None = None
    job_id: str | None = None

    @property
    def blob(self) -> str:
        """The key of the blob with the file's content."""
        return f"{blob_prefix(self.key)}/content"


def put(tx: Tx, file: File) -> File | None:
    """Store the record of an uploaded file, and return that of the file it replaces, if any."""
    replaced = remove(tx, file.project, file.name)
    trash.finish_upload(tx, blob_prefix(file.key))
    tx.execute(files.insert(), asdict(file))
    return replaced


def get(tx: Tx, project: str, name: str) -> File | None:
    row = tx.execute(select(files).where(files.c.project == project, files.c.name == name)).mappings().first()
    return File(**row) if row else None


def page(tx: Tx, project: str, prefix: str, cursor: str | None, limit: int) -> Page[File]:
    """Return a page of a project's files whose names start with `prefix`, in order of name."""
    name = files.c.name
    query = select(files).where(files.c.project == project, name < prefix + chr(sys.maxunicode))
    if not cursor or cursor < prefix:  # SQLite seeks by only one lower bound, so give it only the higher.
        query, cursor = query.where(name >= prefix), None
    return pages.by_key(tx, query, [name], cursor, limit, _read)


def page_of_job(tx: Tx, seq: int, cursor: str | None, limit: int) -> Page[File]:
    """Return a page of the files whose last writer was this job or one of its members, in order of name."""
    writers = select(jobs.c.seq).where(or_(jobs.c.seq == seq, jobs.c.parent == seq, jobs.c.root == seq))
    query = select(files).where(files.c.job.is_not(None), files.c.job.in_(writers))
    return pages.by_key(tx, query, [files.c.name], cursor, limit, _read)


def _read(tx: Tx, query: pages.Query) -> list[File]:
    return [File(**row) for row in tx.execute(query).mappings()]


def remove(tx: Tx, project: str, name: str) -> File | None:
    """Delete a file's record and put its blob in the trash. Return the record, or None if there was none."""
    tx.advisory_lock(zlib.crc32(f"{project}/{name}".encode()))
    removal = delete(files).where(files.c.project == project, files.c.name == name).returning(files)
    if (row := tx.execute(removal).mappings().first()) is None:
        return None
    trash.add(tx, blob_prefix(row["key"]))
    return File(**row)


def blob_prefix(key: str) -> str:
    return f"files/{key}"
