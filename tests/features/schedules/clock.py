import contextlib

from sqlalchemy import update

from raygate.store.db.tables import schedules
from tests.support.storage import database_of

EACH_SECOND = "* * * * * *"
RARELY = "0 0 29 2 *"


def set_back(gateway, name, at):
    """As if the gateway had been down since the schedule's tick at this time."""
    with contextlib.closing(database_of(gateway)) as db, db.maintenance() as tx:
        tx.execute(update(schedules).where(schedules.c.name == name).values(next_at=at))
