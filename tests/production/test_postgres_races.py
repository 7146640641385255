import asyncio
import contextlib
import threading

from raygate.store import schema, trash
from raygate.store.database import Database
from tests.support.storage import postgres


def test_the_loser_of_a_deadlock_is_run_again_and_announced_once():
    both_hold_one, runs, announced = threading.Barrier(2), [], []

    def change(tx, first, second):
        runs.append(first)
        tx.after_commit(lambda: announced.append(first))
        trash.add(tx, first)
        if runs.count(first) == 1:
            both_hold_one.wait(60)
        trash.add(tx, second)

    async def race(db):
        await asyncio.gather(db.write(change, "a", "b"), db.write(change, "b", "a"))

    with contextlib.closing(Database(postgres().new_database())) as db:
        with db.maintenance() as tx:
            schema.upgrade(tx)
        asyncio.run(race(db))
    assert (len(runs), sorted(announced)) == (3, ["a", "b"])
