"""The versions of the stored configuration. The last one holds, and one without content hands back to the file."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, func, select

from raygate.store.db import signals
from raygate.store.db.database import Tx
from raygate.store.db.tables import configs

_APPLY_LOCK = 0x636F_6E66
_LAST = select(func.max(configs.c.version))


def last_version(tx: Tx) -> int:
    """0 if there is none."""
    return tx.execute(_LAST).scalar() or 0


def get(tx: Tx, version: int) -> Row[*tuple[Any, ...]] | None:
    return tx.execute(select(configs).where(configs.c.version == version)).first()


def add(tx: Tx, sealed: str | None, user: str, summary: str) -> int:
    tx.advisory_lock(_APPLY_LOCK)
    version = last_version(tx) + 1
    tx.execute(
        configs.insert(), {"version": version, "sealed": sealed, "user": user, "at": time.time(), "summary": summary}
    )
    tx.notify(signals.CONFIG)
    return version


def latest(tx: Tx, limit: int) -> Sequence[Row[*tuple[Any, ...]]]:
    query = select(*configs.c["version", "user", "at", "summary"]).order_by(configs.c.version.desc())
    return tx.execute(query.limit(limit)).all()
