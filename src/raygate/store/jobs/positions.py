"""Works out a waiting job's position in its queue: by priority, then by its user's turn, then by arrival."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import bindparam, func, select

from raygate.domain.jobs.records import Job
from raygate.scheduler.snapshot import User
from raygate.store.db.database import Tx
from raygate.store.db.tables import jobs
from raygate.store.jobs import attempts
from raygate.store.jobs.waiting import IN_QUEUE

_LINE = jobs.c["priority", "project", "user"]
_LINES = (
    select(*_LINE, func.count(), func.min(jobs.c.seq))
    .where(*IN_QUEUE)
    .group_by(*_LINE)
    .order_by(jobs.c.priority.desc(), jobs.c.project, jobs.c.user)
)
_IN_LINE = (*IN_QUEUE, *(column == bindparam(column.name) for column in _LINE))
_BEFORE = select(func.count()).where(*_IN_LINE, jobs.c.seq < bindparam("first"))
_FROM = select(jobs.c.seq).where(*_IN_LINE, jobs.c.seq >= bindparam("first")).order_by(jobs.c.seq)
_BETWEEN = _FROM.where(jobs.c.seq < bindparam("last"))
_FRONT = _FROM.limit(bindparam("limit"))


class _Order:
    """The order of one queue's waiting jobs, kept as one line of jobs for each priority and user."""

    def __init__(self, tx: Tx, queue: str) -> None:
        self._tx, self._queue = tx, queue
        self._lines: dict[int, dict[User, tuple[int, int]]] = defaultdict(dict)
        for priority, project, user, count, oldest in tx.execute(_LINES, {"queue": queue}):
            self._lines[priority][User(project, user)] = (count, oldest)
        self._turns: dict[int, list[User]] = {}

    @property
    def priorities(self) -> list[int]:
        """The priorities at which jobs wait, highest first."""
        return list(self._lines)

    def users(self, priority: int) -> list[User]:
        """List the users who have jobs waiting at this priority, in the order of their turns."""
        lines = self._lines.get(priority, {})

        def turn(user: User) -> tuple[float, int]:
            return attempts.last_turn(self._tx, self._queue, *user) or -math.inf, lines[user][1]

        if priority not in self._turns:
            self._turns[priority] = sorted(lines, key=turn) if len(lines) > 1 else list(lines)
        return self._turns[priority]

    def position(self, priority: int, user: User, own_ahead: int) -> int:
        """Return the position, from 1, of a job that has `own_ahead` jobs of its user and priority before it."""
        ahead = sum(count for higher, lines in self._lines.items() if higher > priority for count, _ in lines.values())
        rounds = own_ahead + 1
        for other in self.users(priority):
            rounds -= other == user
            ahead += min(rounds, self._lines[priority][other][0])
        return ahead + 1


def of(tx: Tx, waiting: Iterable[Job]) -> dict[int, int]:
    """Return each waiting job's position in its queue, by job number. The first position is 1."""
    lines = defaultdict(list)
    for job in waiting:
        lines[job.queue, job.priority, User(job.project, job.user)].append(job.seq)
    orders = {queue: _Order(tx, queue) for queue in {queue for queue, _, _ in lines}}
    found = {}
    for (queue, priority, user), seqs in lines.items():
        span = _line(queue, priority, user) | {"first": min(seqs), "last": max(seqs)}
        before = tx.execute(_BEFORE, span).scalar_one()
        between = tx.execute(_BETWEEN, span).scalars().all() if len(seqs) > 1 else []
        for seq in seqs:
            found[seq] = orders[queue].position(priority, user, before + bisect.bisect_left(between, seq))
    return found


def first(tx: Tx, queue: str, project: str | None, limit: int) -> list[int]:
    """Return the numbers of the first jobs that wait in a queue, in order, of one project or of all."""
    order, found = _Order(tx, queue), list[int]()
    for priority in order.priorities:
        if len(found) >= limit:
            break
        users = [user for user in order.users(priority) if project in (None, user.project)][:limit]
        fronts = [
            tx.execute(_FRONT, _line(queue, priority, user) | {"first": 0, "limit": limit}).scalars().all()
            for user in users
        ]
        found += [front[turn] for turn in range(limit) for front in fronts if turn < len(front)]
    return found[:limit]


def _line(queue: str, priority: int, user: User) -> dict[str, object]:
    return {"queue": queue, "priority": priority, "project": user.project, "user": user.name}
