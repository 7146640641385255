"""Who was offboarded, and what of theirs is still there. A row for all projects stays, and bars the name."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, delete, select, update

from raygate.store.db.database import Tx
from raygate.store.db.tables import app_hosts, holds, jobs, offboardings, personal_secrets, schedules

EVERYWHERE = ""


def add(tx: Tx, user: str, project: str, by: str) -> None:
    tx.upsert(offboardings, user=user, project=project, by=by, at=time.time(), settled=False)


def bars(tx: Tx, user: str) -> bool:
    return tx.execute(select(offboardings).filter_by(user=user, project=EVERYWHERE)).first() is not None


def barred(tx: Tx) -> list[str]:
    return list(tx.execute(select(offboardings.c.user).filter_by(project=EVERYWHERE)).scalars())


def remove(tx: Tx, user: str, project: str) -> bool:
    return bool(tx.execute(delete(offboardings).filter_by(user=user, project=project)).rowcount)


def unsettled(tx: Tx, begun_before: float) -> Sequence[Row[*tuple[Any, ...]]]:
    return tx.execute(select(offboardings).where(~offboardings.c.settled, offboardings.c.at < begun_before)).all()


def is_unsettled(tx: Tx, user: str, project: str) -> bool:
    query = select(offboardings).filter_by(user=user, project=project, settled=False)
    return tx.execute(query.with_for_update()).first() is not None


def settle(tx: Tx, user: str, project: str, at: float) -> None:
    done = update(offboardings).values(settled=True) if project == EVERYWHERE else delete(offboardings)
    tx.execute(done.filter_by(user=user, project=project, at=at))


def users_with_work(tx: Tx, project: str) -> set[str]:
    """Whoever has a job that has not ended, a schedule or a personal secret."""
    queries = (
        select(jobs.c.user).where(jobs.c.ended_at.is_(None)),
        select(personal_secrets.c.user),
        select(schedules.c.user),
    )
    return {
        user
        for query in queries
        for user in tx.execute((query.filter_by(project=project) if project else query).distinct()).scalars()
    }


def unended_jobs(tx: Tx, user: str, project: str) -> Sequence[Row[*tuple[Any, ...]]]:
    """Oldest first. The job that hosts a project's apps is the project's, whoever's name it has."""
    hosting = select(app_hosts.c.holder).where(app_hosts.c.holder.is_not(None))
    query = select(jobs.c.seq, jobs.c.project, jobs.c.state, jobs.c.kind).where(
        jobs.c.user == user, jobs.c.ended_at.is_(None)
    )
    query = query.where(jobs.c.seq.not_in(hosting)).order_by(jobs.c.seq)
    return tx.execute(query.where(jobs.c.project == project) if project else query).all()


def jobs_with_holds(tx: Tx, user: str, project: str) -> list[int]:
    query = select(jobs.c.seq).where(jobs.c.seq.in_(select(holds.c.job)), jobs.c.user == user)
    return list(tx.execute(query.where(jobs.c.project == project) if project else query).scalars())


def secrets_of(tx: Tx, user: str, project: str) -> Sequence[Row[*tuple[Any, ...]]]:
    query = select(personal_secrets.c.project, personal_secrets.c.name).filter_by(user=user)
    return tx.execute(query.filter_by(project=project) if project else query).all()
