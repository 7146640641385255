"""Schedules, and the history of their ticks."""

import zlib
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from sqlalchemy import Select, Table, delete, exists, func, select, union, update

from raygate.domain.schedules.records import Schedule, Tick, TickOutcome
from raygate.domain.states import JobState
from raygate.store import pages
from raygate.store.database import Tx
from raygate.store.tables import jobs, schedules, ticks

TOPIC = "schedules"
"""Wakes the controller: a schedule's next tick has changed."""
TICKS_KEPT = 1000

_ALL = select(*(column for column in schedules.c if column.name not in ("sealed", "submitted")))
_TICKS = select(ticks.c.id, ticks.c.at, ticks.c.outcome, ticks.c.reason, ticks.c.job, ticks.c.job_id)
_IS_WAITING = ticks.c.outcome == TickOutcome.WAITING


def lock(tx: Tx, project: str, name: str) -> Schedule | None:
    """Read a schedule that this transaction may change or create. Lock it before its jobs."""
    tx.advisory_lock(zlib.crc32(f"schedule {project}/{name}".encode()))
    return get(tx, project, name)


def get(tx: Tx, project: str, name: str) -> Schedule | None:
    return next(iter(_read(tx, _ALL.where(schedules.c.project == project, schedules.c.name == name))), None)


def page(tx: Tx, project: str, after: str, limit: int) -> tuple[list[Schedule], bool]:
    query = _ALL.where(schedules.c.project == project, schedules.c.name > after)
    return pages.read(tx, query.order_by(schedules.c.name), limit, _read)


def names(tx: Tx, project: str) -> list[str]:
    return list(tx.execute(select(schedules.c.name).where(schedules.c.project == project)).scalars())


def of_user(tx: Tx, user: str, project: str | None) -> list[Schedule]:
    query = _ALL.where(schedules.c.user == user, *([schedules.c.project == project] if project else []))
    return _read(tx, query.order_by(schedules.c.project, schedules.c.name))


def put(tx: Tx, schedule: Schedule, submitted: dict[str, Any], sealed: str) -> None:
    """`submitted` is its job as it is shown, and `sealed` all of that job, encrypted."""
    tx.upsert(schedules, **asdict(schedule), submitted=submitted, sealed=sealed)
    tx.notify(TOPIC)


def change(tx: Tx, schedule: Schedule, **changes: Any) -> Schedule:
    tx.execute(update(schedules).where(*_named(schedules, schedule)).values(changes))
    return replace(schedule, **changes)


def remove(tx: Tx, schedule: Schedule) -> None:
    for table in (ticks, schedules):
        tx.execute(delete(table).where(*_named(table, schedule)))


def shown_job(tx: Tx, schedule: Schedule) -> dict[str, Any] | None:
    return tx.execute(select(schedules.c.submitted).where(*_named(schedules, schedule))).scalar()


def sealed_job(tx: Tx, schedule: Schedule) -> str:
    return str(tx.execute(select(schedules.c.sealed).where(*_named(schedules, schedule))).scalar_one())


def due(tx: Tx, now: float) -> list[tuple[str, str]]:
    """The project and name of each schedule whose time has come, or whose waiting tick need wait no longer."""
    name = (schedules.c.project, schedules.c.name)
    running = exists().where(jobs.c.seq == schedules.c.last_job, jobs.c.ended_at.is_(None))
    its_ticks = (ticks.c.project == name[0]) & (ticks.c.name == name[1])
    freed = select(*name).join(ticks, its_ticks).where(_IS_WAITING, ~running)
    return [
        (row.project, row.name) for row in tx.execute(union(select(*name).where(schedules.c.next_at <= now), freed))
    ]


def earliest(tx: Tx) -> float | None:
    return tx.execute(select(func.min(schedules.c.next_at))).scalar()


def any_waiting(tx: Tx) -> bool:
    return bool(tx.execute(select(exists().where(_IS_WAITING))).scalar())


def waiting_tick(tx: Tx, schedule: Schedule) -> Tick | None:
    row = tx.execute(_TICKS.where(*_named(ticks, schedule), _IS_WAITING)).mappings().first()
    return Tick(**row) if row else None


def add_tick(tx: Tx, schedule: Schedule, at: float, outcome: TickOutcome, reason: str) -> Tick:
    values: dict[str, Any] = {"at": at, "outcome": outcome, "reason": reason, "job": None, "job_id": None}
    added = ticks.insert().values(project=schedule.project, name=schedule.name, **values).returning(ticks.c.id)
    return Tick(id=tx.execute(added).scalar_one(), **values)


def change_tick(tx: Tx, tick: Tick, **changes: Any) -> None:
    tx.execute(update(ticks).where(ticks.c.id == tick.id).values(changes))


def trim_history(tx: Tx, schedule: Schedule) -> None:
    own = _named(ticks, schedule)
    oldest_kept = select(ticks.c.id).where(*own).order_by(ticks.c.id.desc()).offset(TICKS_KEPT - 1).limit(1)
    tx.execute(delete(ticks).where(*own, ticks.c.id < oldest_kept.scalar_subquery()))


def history(tx: Tx, schedule: Schedule, before: int | None, limit: int) -> tuple[list[Tick], bool]:
    query = _TICKS.where(*_named(ticks, schedule)).order_by(ticks.c.id.desc())
    return pages.read(tx, query.where(ticks.c.id < before) if before else query, limit, _read_ticks)


def job_states(tx: Tx, seqs: Iterable[int | None]) -> dict[int | None, tuple[str, JobState]]:
    """The id and state of each of these jobs that still exists."""
    query = select(jobs.c.seq, jobs.c.id, jobs.c.state).where(jobs.c.seq.in_(set(seqs) - {None}))
    return {row.seq: (row.id, row.state) for row in tx.execute(query)}


def last_success_before(tx: Tx, seq: int) -> int | None:
    """If a schedule submitted this job: the latest earlier job of that schedule that succeeded and still exists."""
    own = ticks.alias()
    siblings = (ticks.c.project == own.c.project) & (ticks.c.name == own.c.name) & (ticks.c.job < seq)
    query = select(func.max(ticks.c.job)).join(own, siblings).join(jobs, jobs.c.seq == ticks.c.job)
    return tx.execute(query.where(own.c.job == seq, jobs.c.state == JobState.SUCCEEDED)).scalar()


def _named(table: Table, schedule: Schedule) -> tuple[Any, Any]:
    return table.c.project == schedule.project, table.c.name == schedule.name


def _read_ticks(tx: Tx, query: pages.Query) -> list[Tick]:
    return [Tick(**row) for row in tx.execute(query).mappings()]


def _read(tx: Tx, query: Select[*tuple[Any, ...]]) -> list[Schedule]:
    return [Schedule(**row) for row in tx.execute(query).mappings()]
