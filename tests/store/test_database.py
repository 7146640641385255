import asyncio
import threading

import pytest
from sqlalchemy import event

from raygate.domain.errors import Conflict
from raygate.store import lease, trash
from raygate.store.database import Deposed

pytestmark = pytest.mark.anyio


async def stored(db):
    return set(await db.read(trash.some, 1000))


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
        assert (await stored(db), await db.glance(trash.some, 1), await alarm.wait(0)) == (set(), [], False)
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
        assert trash.some(tx, 10) == ["before"]
        await db.write(trash.add, "after")
        assert trash.some(tx, 10) == ["before"]


async def take_over(db):
    return await db.write(lease.take_over, await db.read(lease.current))


async def test_only_one_of_several_rivals_gets_the_next_term(db):
    seen = await db.read(lease.current)
    terms = await asyncio.gather(*(db.write(lease.take_over, seen) for _ in range(8)))
    assert [term for term in terms if term] == [1]


async def test_a_renewed_lease_cannot_be_taken(db):
    leader = db.fenced(await take_over(db))
    seen = await db.read(lease.current)
    await leader.write(lease.renew)
    assert await db.write(lease.take_over, seen) is None


async def test_a_write_that_waited_for_a_takeover_is_refused(db):
    old, pause = db.fenced(await take_over(db)), Pause()

    def slow_takeover(tx):
        term = lease.take_over(tx, lease.current(tx))
        pause(tx)
        return term

    takeover = asyncio.create_task(db.write(slow_takeover))
    await pause.reached()
    late = asyncio.create_task(old.write(trash.add, "late"))
    assert not (await asyncio.wait([late], timeout=0.2))[0]
    pause.let_go()

    with pytest.raises(Deposed):
        await late
    await db.fenced(await takeover).write(trash.add, "new")
    assert await stored(db) == {"paused", "new"}


async def test_a_takeover_waits_for_the_old_leaders_open_write(db):
    old, pause = db.fenced(await take_over(db)), Pause()
    await pause.begin(old)
    takeover = asyncio.create_task(take_over(db))
    assert not (await asyncio.wait([takeover], timeout=0.2))[0]
    pause.let_go()
    assert (await takeover, await stored(db)) == (2, {"paused"})
    await pause.write
