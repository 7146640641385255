"""Which features have rows that wait for a controller."""

from sqlalchemy import select

from raygate.store.db.database import Tx
from raygate.store.db.tables import app_versions, channels, schedules

_TABLES = {"apps": app_versions, "notices": channels, "schedules": schedules}


def features_with_work(tx: Tx) -> set[str]:
    """Return the names of the features that have an app to run, a channel to send to, or a schedule to fire."""
    return {name for name, table in _TABLES.items() if tx.execute(select(table.c.project).limit(1)).first()}
