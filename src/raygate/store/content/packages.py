"""Uploaded packages, and what refers to them. A name may be uploaded again, so references use the key."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from sqlalchemy import delete, exists, select, update

from raygate.store.content import trash
from raygate.store.db.database import Tx
from raygate.store.db.tables import package_uses, packages


@dataclass(frozen=True, kw_only=True)
class Package:
    """The record of an uploaded archive of code. Its content is in the blob store."""

    key: str
    project: str
    name: str
    digest: str
    size: int
    uploaded_at: float
    used_at: float
    has_lock: bool | None = None
    """Whether the package has a pyproject.toml and a uv.lock at its top."""

    @property
    def blob(self) -> str:
        """The key of the blob with the package's content."""
        return f"{blob_prefix(self.key)}/content"

    @property
    def index_blob(self) -> str:
        """The key of the blob that lists the package's files. Not every package has one."""
        return f"{blob_prefix(self.key)}/index"


def blob_prefix(key: str) -> str:
    return f"packages/{key}"


def add(tx: Tx, package: Package) -> None:
    trash.finish_upload(tx, blob_prefix(package.key))
    tx.execute(packages.insert(), asdict(package))


def get(tx: Tx, key: str) -> Package:
    return Package(**tx.execute(select(packages).where(packages.c.key == key)).mappings().one())


def latest(tx: Tx, project: str, name: str) -> Package | None:
    """Return the project's most recently uploaded package of this name, or None."""
    query = select(packages).where(packages.c.project == project, packages.c.name == name)
    row = tx.execute(query.order_by(packages.c.uploaded_at.desc()).limit(1)).mappings().first()
    return Package(**row) if row else None


def recent_zips(tx: Tx, project: str, smallest: int, limit: int) -> list[Package]:
    """Return a project's zip packages of at least `smallest` bytes, the most recently used first."""
    wanted = (packages.c.project == project, packages.c.name.endswith(".zip"), packages.c.size >= smallest)
    query = select(packages).where(*wanted).order_by(packages.c.used_at.desc()).limit(limit)
    return [Package(**row) for row in tx.execute(query).mappings()]


def touch(tx: Tx, key: str) -> bool:
    """Restart a package's retention period. Return False if the package has just been removed."""
    return bool(tx.execute(update(packages).where(packages.c.key == key).values(used_at=time.time())).rowcount)


def add_references(tx: Tx, referrer: str, keys: Iterable[str]) -> None:
    """Record that a job, a program version or an app version uses these packages, which keeps them from expiring."""
    for key in set(keys):
        tx.execute(package_uses.insert(), {"holder": referrer, "package": key})


def remove_references(tx: Tx, referrer: str) -> None:
    """Remove all of a referrer's references to packages, so that those may expire."""
    tx.execute(delete(package_uses).where(package_uses.c.holder == referrer))


def remove_unused(tx: Tx, before: float, limit: int) -> int:
    """Delete up to `limit` unreferenced packages that were last used before `before`, and return how many.

    Their blobs go to the trash.
    """
    unused = (packages.c.used_at < before, ~exists().where(package_uses.c.package == packages.c.key))
    keys = tx.execute(select(packages.c.key).where(*unused).limit(limit).with_for_update()).scalars().all()
    for key in keys:
        tx.execute(delete(packages).where(packages.c.key == key))
        trash.add(tx, blob_prefix(key))
    return len(keys)
