import asyncio
import threading

import pytest
from sqlalchemy import event

from raygate.domain.errors import Conflict
from raygate.store.content import trash
from raygate.store.db import leases
from raygate.store.db.database import LeaseLost

pytestmark = pytest.mark.anyio


async def stored(db):
    return set(await db.read(trash.due, 1000))


class Pause:
    """A change that stays open until it is let go."""

    def __init__(self):
        self._reached, self._free = threading.Event(), threading.Event()

    def __call__(self, tx):
        trash.add(tx, "paused")
        self._reached.set()
        assert self._free.wait(60)

    async def begin(self, db):
        self.write = asyncio.create_task(db.write(self))
        await self.reached()

    async def reached(self):
        assert await asyncio.to_thread(self._reached.wait, 60)

    def let_go(self):
        self._free.set()


async def test_a_change_that_fails_undoes_itself_and_none_of_the_concurrent_ones(db):
    committed = set()

    def change(tx, number):
        trash.add(tx, str(number))
        tx.after_commit(lambda: committed.add(str(number)))
        if number % 3 == 0:
            raise Conflict(str(number))
        return number

    results = await asyncio.gather(*(db.write(change, number) for number in range(250)), return_exceptions=True)

    assert [str(result) for result in results] == [str(number) for number in range(250)]
    assert [isinstance(result, Conflict) for result in results] == [number % 3 == 0 for number in range(250)]
    assert await stored(db) == committed == {str(number) for number in range(250) if number % 3}


async def test_concurrent_writes_to_sqlite_share_a_commit(db):
    if db.shared:
        pytest.skip("PostgreSQL groups commits itself")
    commits = []
    event.listen(await db.read(lambda tx: tx.connection.engine), "commit", commits.append)

    await asyncio.gather(*(db.write(trash.add, str(number)) for number in range(50)))

    assert (len(await stored(db)), len(commits)) == (50, 1)


async def test_nobody_sees_or_hears_of_a_change_before_its_commit(db):
    pause = Pause()
    with db.signals.listen("cleanup") as alarm:
        await pause.begin(db)
        assert (await stored(db), await db.read_inline(trash.due, 1), await alarm.wait(0)) == (set(), [], False)
        pause.let_go()
        await pause.write
        assert (await stored(db), await alarm.wait(0)) == ({"paused"}, True)


async def test_a_change_is_announced_although_its_caller_has_left(db):
    pause = Pause()
    with db.signals.listen("cleanup") as alarm:
        await pause.begin(db)
        pause.write.cancel()
        pause.let_go()
        assert await alarm.wait(60)
    await db.write(trash.add, "next")
    assert await stored(db) == {"paused", "next"}


@pytest.mark.parametrize("steps", range(4))
async def test_a_cancellation_that_comes_with_the_commit_is_not_lost(db, steps):
    cancelled = []

    def cancel_after(steps):
        if steps:
            asyncio.get_running_loop().call_soon(cancel_after, steps - 1)
        else:
            cancelled.append(write.cancel())

    write = asyncio.create_task(db.write(lambda tx: tx.after_commit(lambda: cancel_after(steps))))
    await asyncio.wait([write])
    assert write.cancelled() == any(cancelled)


async def test_a_failing_callback_fails_neither_the_write_nor_the_next_callback(db, caplog):
    called = []

    def change(tx):
        tx.after_commit(lambda: 1 / 0)
        tx.after_commit(lambda: called.append(True))
        return "done"

    assert (await db.write(change), called) == ("done", [True])
    assert "ZeroDivisionError" in caplog.text


async def test_a_snapshot_sees_one_moment_and_holds_up_no_writer(db):
    await db.write(trash.add, "before")
    with db.maintenance(snapshot=True) as tx:
        assert trash.due(tx, 10) == ["before"]
        await db.write(trash.add, "after")
        assert trash.due(tx, 10) == ["before"]


async def holding(db, name="work"):
    """A new replica as the others see it, and its database."""
    replica = await db.write(leases.join, {})
    lease = await db.write(leases.acquire, name, replica)
    return next(member for member in await db.read(leases.members) if member.id == replica), db.fenced(lease)


async def test_only_one_of_several_rivals_gets_a_lease(db):
    rivals = [await db.write(leases.join, {}) for _ in range(8)]
    acquired = await asyncio.gather(*(db.write(leases.acquire, "work", rival) for rival in rivals))
    assert len([lease for lease in acquired if lease]) == 1


async def test_a_replica_that_has_renewed_since_it_was_seen_keeps_its_leases(db):
    seen, fenced = await holding(db)
    await db.write(leases.renew, seen.id, {})
    await db.write(leases.expire, seen)
    await fenced.write(trash.add, "kept")


async def test_one_that_was_taken_for_dead_can_neither_renew_nor_acquire(db):
    seen, _ = await holding(db)
    await db.write(leases.expire, seen)
    for attempt in (db.write(leases.renew, seen.id, {}), db.write(leases.acquire, "other", seen.id)):
        with pytest.raises(LeaseLost):
            await attempt


async def test_a_lease_that_was_released_fences_out_only_its_own_work(db):
    seen, fenced = await holding(db)
    other = db.fenced(await db.write(leases.acquire, "other", seen.id))
    await db.write(leases.release, "work", seen.id)
    await db.write(leases.acquire, "work", seen.id)
    await other.write(trash.add, "other")
    with pytest.raises(LeaseLost):
        await fenced.write(trash.add, "late")


async def test_a_write_that_waited_for_an_expiry_is_refused(db):
    (seen, old), pause = await holding(db), Pause()

    def slow_expiry(tx):
        leases.expire(tx, seen)
        pause(tx)

    expiry = asyncio.create_task(db.write(slow_expiry))
    await pause.reached()
    late = asyncio.create_task(old.write(trash.add, "late"))
    assert not (await asyncio.wait([late], timeout=0.2))[0]
    pause.let_go()

    with pytest.raises(LeaseLost):
        await late
    await expiry
    await (await holding(db))[1].write(trash.add, "new")
    assert await stored(db) == {"paused", "new"}


async def test_an_expiry_waits_for_the_holders_open_write(db):
    (seen, old), pause = await holding(db), Pause()
    await pause.begin(old)
    expiry = asyncio.create_task(db.write(leases.expire, seen))
    assert not (await asyncio.wait([expiry], timeout=0.2))[0]
    pause.let_go()
    await expiry
    assert await stored(db) == {"paused"}
    await pause.write
