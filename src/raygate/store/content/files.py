"""Projects' files. Each upload is a blob of its own, so a reader never sees half of a new one."""

import sys
import zlib
from dataclasses import asdict, dataclass

from sqlalchemy import delete, or_, select

from raygate.store.content import trash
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


def page(tx: Tx, project: str, prefix: str, after: str, limit: int) -> list[File]:
    """List a project's files whose names start with `prefix` and come after `after`, in order of name."""
    name = files.c.name
    start = name > after if after >= prefix else name >= prefix
    query = select(files).where(files.c.project == project, start, name < prefix + chr(sys.maxunicode))
    return [File(**row) for row in tx.execute(query.order_by(name).limit(limit)).mappings()]


def page_of_job(tx: Tx, seq: int, after: str, limit: int) -> list[File]:
    """List the files whose last writer was this job or one of its members, in order of name from `after` on."""
    writers = select(jobs.c.seq).where(or_(jobs.c.seq == seq, jobs.c.parent == seq, jobs.c.root == seq))
    query = select(files).where(files.c.job.is_not(None), files.c.job.in_(writers), files.c.name > after)
    return [File(**row) for row in tx.execute(query.order_by(files.c.name).limit(limit)).mappings()]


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
