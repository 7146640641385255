"""One pass over the waiting jobs.

A pass keeps two sets of accounts. `present` counts every attempt that holds quota. `future` leaves out those that are
leaving, and counts the jobs that wait for their room. A job starts only if it fits both, so quota is never exceeded,
room that is coming is not evicted for twice, and no later job takes it.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain

from raygate.domain.states import QueueMode
from raygate.scheduler import reasons
from raygate.scheduler.order import Cursor, Kind, Line
from raygate.scheduler.preemption import Holder, Holders, Search
from raygate.scheduler.quota import Account, Need, open_accounts
from raygate.scheduler.snapshot import Admission, Eviction, Plan, Running, Snapshot

_Rank = tuple[float, ...]


def schedule(snapshot: Snapshot, now: float, limit: int = 50) -> Plan:
    """Decide which jobs start, at most `limit` of them, which are evicted, and why the others wait."""
    loan_limits: dict[str, int] = {}
    while True:
        attempt = _Pass(snapshot, now, limit, loan_limits)
        plan = attempt.run()
        if not attempt.recalled:
            return plan
        # A job further back would evict a borrower that this very pass let in, and so again after every eviction.
        # Decide anew without that loan. The limits only fall, so this ends.
        loan_limits = loan_limits | attempt.recalled


@dataclass(frozen=True)
class _Room:
    flavor: str
    need: Need
    borrows: bool
    ready: bool = False
    victims: list[Holder] = field(default_factory=list)


@dataclass
class _Queue:
    """A queue's state during a pass."""

    present: Account
    future: Account
    line: Line
    fair: bool
    loan_limit: int | None
    loans: int = 0
    barrier: str | None = None
    """In strict order: why the job in front waits."""
    blocked: bool = False
    """In strict order: the job in front has no room coming either."""

    @property
    def may_borrow(self) -> bool:
        return self.loan_limit is None or self.loans < self.loan_limit


class _Pass:
    def __init__(self, snapshot: Snapshot, now: float, limit: int, loan_limits: dict[str, int]) -> None:
        self.recalled: dict[str, int] = {}
        """By queue: the first of this pass's loans that was wanted back."""
        self._snapshot = snapshot
        self._limit = limit
        self._plan = Plan([], [], {})
        self._present = open_accounts(snapshot.queues)
        self._future = open_accounts(snapshot.queues)
        self._holders: dict[str, Holders] = {}
        self._leaving: list[tuple[Account, Need]] = []
        self._short: list[tuple[_Queue, Cursor]] = []
        self._no_room: set[tuple[Kind, float]] = set()
        self._expecting: dict[str, tuple[Account, Need]] = {}

        running: dict[str, list[Running]] = defaultdict(list)
        for attempt in snapshot.running:
            running[attempt.queue].append(attempt)
        cursors = self._open_lanes()
        self._queues: dict[str, _Queue] = {}
        for name, queue in snapshot.queues.items():
            self._charge(name, running[name])
            if cursors[name]:
                line = Line(cursors[name], running[name], snapshot.last_turns, now - queue.starvation_timeout)
                cohort = snapshot.cohorts.get(queue.cohort or "")
                fair = cohort is not None and cohort.fair_sharing
                self._queues[name] = _Queue(self._present[name], self._future[name], line, fair, loan_limits.get(name))

    def run(self) -> Plan:
        contenders = [(first[0], name) for name, queue in self._queues.items() if (first := self._contender(queue))]
        heapq.heapify(contenders)
        while contenders:
            rank, name = heapq.heappop(contenders)
            queue = self._queues[name]
            # Other queues have moved since this one was ranked.
            contender = self._contender(queue)
            if contender and contender[0] <= rank:
                self._serve(queue, *contender[1:])
                contender = self._contender(queue)
            if contender:
                heapq.heappush(contenders, (contender[0], name))
        shortages: dict[Kind, str] = {}
        for queue, cursor in self._short:
            if cursor.kind not in shortages:
                shortages[cursor.kind] = self._shortage(queue, cursor)
            self._plan.reasons.setdefault(cursor.lane.key, shortages[cursor.kind])
        for key, (account, need) in self._expecting.items():
            self._plan.reasons[key] = self._stopping(account, need)
        return self._plan

    def _open_lanes(self) -> dict[str, list[Cursor]]:
        """The lanes that compete, by queue. The others get their reason here and block nobody."""
        cursors = defaultdict(list)
        kinds: dict[Hashable, Kind] = {}
        for lane in self._snapshot.lanes:
            if not lane.jobs:
                continue
            account = self._future.get(lane.queue)
            mode = self._snapshot.modes.get(lane.queue, QueueMode.OPEN)
            if account is None:
                self._plan.reasons[lane.key] = f"queue {lane.queue} is no longer configured"
                continue
            # Many lanes differ only in their user, and share what is worked out for one of them.
            shape = (lane.queue, lane.priority, *((flavor, *charge.items()) for flavor, charge in lane.charges.items()))
            kind = kinds.get(shape) or kinds.setdefault(shape, Kind(account.choices(lane.charges)))
            if not kind.choices:
                why = account.why_never(lane.charges)
                self._plan.reasons[lane.key] = f"the job cannot fit until the quota changes: {why}"
            elif mode != QueueMode.OPEN:
                self._plan.reasons[lane.key] = f"queue {lane.queue} is {mode}"
            else:
                cursors[lane.queue].append(Cursor(lane, kind))
        return cursors

    def _charge(self, name: str, running: list[Running]) -> None:
        present, future = self._present[name], self._future[name]
        drained = self._snapshot.modes.get(name) == QueueMode.DRAINED
        staying = defaultdict(list)
        for attempt in running:
            if not attempt.leaving and not drained:
                staying[attempt.priority].append(attempt)
                continue
            need = present.need(attempt.flavor, attempt.charge)
            present.take(need)
            self._leaving.append((future, need))
            if not attempt.leaving:
                self._plan.evictions.append(Eviction(attempt.job, f"queue {name} was drained"))
        self._holders[name] = Holders(future, staying)
        for total in self._holders[name].totals.values():
            present.take(total)
            future.take(total)

    def _contender(self, queue: _Queue) -> tuple[_Rank, Cursor, _Room | None] | None:
        """The queue's first job that has room or is starving. Those in front of it are set aside."""
        name, cap = queue.future.name, queue.future.queue.max_running_per_user
        while cursor := queue.line.first():
            if cap is not None and queue.line.running_for(cursor.lane.user) >= cap:
                self._plan.reasons[cursor.lane.key] = reasons.user_limit(name, cap)
                queue.line.drop_first()
            elif queue.blocked and queue.barrier:
                self._plan.reasons[cursor.lane.key] = queue.barrier
                queue.line.drop_first()
            elif (room := self._find_room(queue, cursor)) or (queue.line.starves(cursor) and queue.may_borrow):
                return self._rank(queue, cursor, room), cursor, room
            else:
                self._set_aside(queue, cursor)
        return None

    def _find_room(self, queue: _Queue, cursor: Cursor) -> _Room | None:
        """The first flavor that fits, even by borrowing; else the first where room is coming, or can be made."""
        # Under fair sharing, whom a job may evict depends on when it came.
        case = (cursor.kind, cursor.job.since if queue.fair else 0)
        if case in self._no_room:
            return None
        room = self._free_room(queue, cursor) or self._make_room(queue, cursor)
        if room is None:
            self._no_room.add(case)
        return room

    def _free_room(self, queue: _Queue, cursor: Cursor) -> _Room | None:
        account = queue.future
        coming = None
        for flavor, need in cursor.kind.choices.items():
            if account.lacks(need) or ((borrows := account.borrows(need)) and not queue.may_borrow):
                continue
            if not queue.present.lacks(need):
                return _Room(flavor, need, borrows, ready=True)
            coming = coming or _Room(flavor, need, borrows)
        return coming

    def _make_room(self, queue: _Queue, cursor: Cursor) -> _Room | None:
        account = queue.future
        if account.queue.preemption.within_queue == account.queue.preemption.reclaim == "never":
            return None
        for flavor, need in cursor.kind.choices.items():
            search = Search(self._holders, account, need, cursor.lane.priority, cursor.job.since)
            if victims := search.victims(queue.fair, queue.may_borrow):
                own = [victim.need for victim in victims if victim.account is account]
                net = {key: amount - sum(freed.get(key, 0) for freed in own) for key, amount in need.items()}
                return _Room(flavor, need, account.borrows(net), victims=victims)
        return None

    def _rank(self, queue: _Queue, cursor: Cursor, room: _Room | None) -> _Rank:
        """The order across queues."""
        account, starves = queue.future, queue.line.starves(cursor)
        need = room.need if room else _awaited(account, cursor)
        borrows = room.borrows if room else account.borrows(need)
        # A starving job's own size is left out of the share, or smaller jobs would always rank before it.
        share = account.share(None if starves else need) if queue.fair and borrows else 0
        return (borrows, share, not (borrows and starves), -cursor.lane.priority, cursor.job.job)

    def _serve(self, queue: _Queue, cursor: Cursor, room: _Room | None) -> None:
        if room is None:
            queue.future.promise(_awaited(queue.future, cursor))
            self._set_aside(queue, cursor)
            return
        lane, job = cursor.lane, cursor.job.job
        # Past the limit nothing more is decided. Each lane is still tried once, for its reason and for recalls.
        deciding = len(self._plan.admissions) < self._limit
        for victim in room.victims:
            self._evict(victim, queue, cursor, room, deciding)
        queue.future.take(room.need)
        self._no_room.clear()
        queue.line.take_turn(lane.user)
        if room.borrows:
            loan = Holder(job, queue.future, lane.priority, room.need, loan=queue.loans)
            self._holders[lane.queue].add_loan(loan)
            queue.loans += 1

        if not deciding:
            self._plan.reasons[lane.key] = reasons.NEXT
        elif not room.ready or lane.key in self._expecting:
            self._expecting.setdefault(lane.key, (queue.future, room.need))
            if queue.future.queue.order == "strict" and not queue.barrier:
                queue.barrier = reasons.behind(lane.queue, "waiting for jobs that were preempted or stopped to end")
        elif queue.barrier:
            self._plan.reasons[lane.key] = queue.barrier
        else:
            queue.present.take(room.need)
            self._plan.admissions.append(Admission(job, lane.key, room.flavor))

        cursor.index += 1
        if cursor.index >= self._limit:
            self._plan.reasons.setdefault(lane.key, reasons.NEXT)
        if not deciding or cursor.index >= min(len(lane.jobs), self._limit):
            queue.line.drop_first()

    def _evict(self, victim: Holder, queue: _Queue, cursor: Cursor, room: _Room, deciding: bool) -> None:
        name = victim.account.name
        victim.account.release(victim.need)
        self._holders[name].remove(victim)
        if victim.loan is not None:
            self.recalled[name] = min(victim.loan, self.recalled.get(name, victim.loan))
        elif deciding:
            self._leaving.append((victim.account, victim.need))
            reason = reasons.eviction(victim, queue.future, cursor.lane.priority, room.flavor, room.borrows)
            self._plan.evictions.append(Eviction(victim.job, reason))

    def _set_aside(self, queue: _Queue, cursor: Cursor) -> None:
        queue.line.drop_first()
        self._short.append((queue, cursor))
        if queue.future.queue.order == "strict":
            queue.blocked = True
            queue.barrier = reasons.behind(cursor.lane.queue, self._shortage(queue, cursor))

    def _shortage(self, queue: _Queue, cursor: Cursor) -> str:
        return "; ".join(
            reasons.shortage(queue.present, queue.future, flavor, need) for flavor, need in cursor.kind.choices.items()
        )

    def _stopping(self, account: Account, need: Need) -> str:
        leaving = sum(other.pool is account.pool and not held.keys().isdisjoint(need) for other, held in self._leaving)
        return reasons.stopping(leaving)


def _awaited(account: Account, cursor: Cursor) -> Need:
    """What a starving job waits for. Always the same flavor, so that room builds up on it."""
    needs = cursor.kind.choices.values()
    return next(chain(filter(account.within_nominal, needs), needs))
