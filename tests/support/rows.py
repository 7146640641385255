"""Stored rows, for what the API does not show."""

import contextlib

from raygate.store.db.tables import metadata
from tests.support.storage import database_of


def rows_of(gateway, table):
    with contextlib.closing(database_of(gateway)) as db, db.maintenance(snapshot=True) as tx:
        return tx.execute(metadata.tables[table].select()).mappings().all()
