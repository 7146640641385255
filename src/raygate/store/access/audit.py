"""The audit trail, which records who changed what."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, select

from raygate.domain.access.callers import Caller
from raygate.store.db.database import Tx
from raygate.store.db.tables import audit

_ADD = audit.insert()


def record(tx: Tx, caller: Caller, action: str, target: str) -> None:
    """Add an entry to the audit trail, saying that the caller did `action` to `target`."""
    entry = {"at": time.time(), "project": caller.project, "user": caller.user, "action": action, "target": target}
    tx.execute(_ADD, entry)


def record_over(tx: Tx, caller: Caller, action: str, target: str, writer: str | None) -> str | None:
    """Add an audit entry for a change to something that `writer` wrote last.

    If `writer` is another user than the caller, the entry names them and they are returned. Otherwise the result is
    None.
    """
    other = None if writer == caller.user else writer
    record(tx, caller, action, f"{target} (was {other}'s)" if other else target)
    return other


def page(tx: Tx, project: str | None, before: int | None, limit: int) -> Sequence[Row[*tuple[Any, ...]]]:
    """Return audit entries with ids below `before`, newest first, of one project or (with None) of all."""
    query = select(audit).order_by(audit.c.id.desc()).limit(limit)
    if project is not None:
        query = query.where(audit.c.project == project)
    if before is not None:
        query = query.where(audit.c.id < before)
    return tx.execute(query).all()
