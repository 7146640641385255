"""Who changed what."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, select

from raygate.domain.access.callers import Caller
from raygate.store.db.database import Tx
from raygate.store.db.tables import audit

_ADD = audit.insert()


def record(tx: Tx, caller: Caller, action: str, target: str) -> None:
    entry = {"at": time.time(), "project": caller.project, "user": caller.user, "action": action, "target": target}
    tx.execute(_ADD, entry)


def record_over(tx: Tx, caller: Caller, action: str, target: str, writer: str | None) -> str | None:
    """Record a change to something that `writer` wrote last. If that is another user, it names and returns them."""
    other = None if writer == caller.user else writer
    record(tx, caller, action, f"{target} (was {other}'s)" if other else target)
    return other


def page(tx: Tx, project: str | None, before: int | None, limit: int) -> Sequence[Row[*tuple[Any, ...]]]:
    query = select(audit).order_by(audit.c.id.desc()).limit(limit)
    if project is not None:
        query = query.where(audit.c.project == project)
    if before is not None:
        query = query.where(audit.c.id < before)
    return tx.execute(query).all()
