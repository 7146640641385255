"""Projects' files. Each upload is a blob of its own, so a reader never sees half of a new one."""

import sys
import zlib
from dataclasses import asdict, dataclass

from sqlalchemy import delete, select

from raygate.store import trash
from raygate.store.database import Tx
from raygate.store.tables import files


@dataclass(frozen=True, kw_only=True)
class File:
    project: str
    name: str
    key: str
    size: int
    updated_by: str
    updated_at: float

    @property
    def blob(self) -> str:
        return f"{blob_prefix(self.key)}/content"


def put(tx: Tx, file: File) -> None:
    remove(tx, file.project, file.name)
    trash.finish_upload(tx, blob_prefix(file.key))
    tx.execute(files.insert(), asdict(file))


def get(tx: Tx, project: str, name: str) -> File | None:
    row = tx.execute(select(files).where(files.c.project == project, files.c.name == name)).mappings().first()
    return File(**row) if row else None


def page(tx: Tx, project: str, prefix: str, after: str, limit: int) -> list[File]:
    name = files.c.name
    start = name > after if after >= prefix else name >= prefix
    query = select(files).where(files.c.project == project, start, name < prefix + chr(sys.maxunicode))
    return [File(**row) for row in tx.execute(query.order_by(name).limit(limit)).mappings()]


def remove(tx: Tx, project: str, name: str) -> bool:
    tx.advisory_lock(zlib.crc32(f"{project}/{name}".encode()))
    key = tx.execute(
        delete(files).where(files.c.project == project, files.c.name == name).returning(files.c.key)
    ).scalar()
    if key:
        trash.add(tx, blob_prefix(key))
    return key is not None


def blob_prefix(key: str) -> str:
    return f"files/{key}"
