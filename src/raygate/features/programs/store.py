"""The rows of programs, their versions, and the projects with which they are shared."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from sqlalchemy import Select, Table, delete, exists, select

from raygate.domain.programs import Program, ProgramName
from raygate.domain.views import Page
from raygate.store.db import pages
from raygate.store.db.database import Tx
from raygate.store.db.tables import program_shares as shares
from raygate.store.db.tables import program_versions as versions
from raygate.store.db.tables import programs


def lock(tx: Tx, project: str, name: str) -> int:
    """Keep others from changing the program until this transaction ends. Returns its last version, or 0."""
    first = tx.inserting(programs).values(project=project, name=name, last_version=0)
    unchanged = first.on_conflict_do_update(index_elements=["project", "name"], set_={"name": name})
    return int(tx.execute(unchanged.returning(programs.c.last_version)).scalar_one())


def add(tx: Tx, program: Program) -> None:
    tx.upsert(programs, project=program.project, name=program.name, last_version=program.version)
    tx.execute(versions.insert(), asdict(program))


def get(tx: Tx, wanted: ProgramName, viewer: str) -> Program | None:
    query = _newest_first(wanted).where(_visible_to(viewer))
    if wanted.version is not None:
        query = query.where(versions.c.version == wanted.version)
    return next(iter(_read(tx, query.limit(1))), None)


def by_request(tx: Tx, wanted: ProgramName, request_key: str) -> Program | None:
    return next(iter(_read(tx, _newest_first(wanted).where(versions.c.request_key == request_key))), None)


def history(tx: Tx, wanted: ProgramName, newest: int, cursor: str | None, limit: int) -> Page[Program]:
    """Return a page of a program's versions, from `newest` down."""
    query = _newest_first(wanted).where(versions.c.version <= newest)
    return pages.by_key(tx, query, [versions.c.version], cursor, limit, _read, descending=True)


def latest(tx: Tx, viewer: str, cursor: str | None, limit: int) -> Page[Program]:
    """Return the latest version of each program that `viewer` owns or may run, in order of project and name."""
    name = (versions.c.project, versions.c.name)
    is_latest = (programs.c.project == name[0]) & (programs.c.name == name[1])
    query = select(versions).join(programs, is_latest & (programs.c.last_version == versions.c.version))
    return pages.by_key(tx, query.where(_visible_to(viewer)), name, cursor, limit, _read)


def remove(tx: Tx, wanted: ProgramName) -> list[int]:
    """Delete a program's versions and shares, and return the version numbers."""
    tx.execute(delete(shares).where(*_named(shares, wanted)))
    return list(tx.execute(delete(versions).where(*_named(versions, wanted)).returning(versions.c.version)).scalars())


def share(tx: Tx, wanted: ProgramName, guest: str) -> None:
    tx.upsert(shares, project=wanted.project, name=wanted.name, guest=guest)


def unshare(tx: Tx, wanted: ProgramName, guest: str) -> bool:
    return bool(tx.execute(delete(shares).where(*_named(shares, wanted), shares.c.guest == guest)).rowcount)


def guests(tx: Tx, project: str, names: Iterable[str]) -> defaultdict[str, list[str]]:
    query = select(shares).where(shares.c.project == project, shares.c.name.in_(set(names)))
    found = defaultdict(list)
    for row in tx.execute(query.order_by(shares.c.guest)):
        found[row.name].append(row.guest)
    return found


def _named(table: Table, wanted: ProgramName) -> tuple[Any, Any]:
    return table.c.project == wanted.project, table.c.name == wanted.name


def _newest_first(wanted: ProgramName) -> Select[*tuple[Any, ...]]:
    return select(versions).where(*_named(versions, wanted)).order_by(versions.c.version.desc())


def _visible_to(viewer: str) -> Any:
    shared = (shares.c.project == versions.c.project, shares.c.name == versions.c.name, shares.c.guest == viewer)
    return (versions.c.project == viewer) | exists().where(*shared)


def _read(tx: Tx, query: Select[*tuple[Any, ...]]) -> list[Program]:
    return [Program(**row) for row in tx.execute(query).mappings()]
