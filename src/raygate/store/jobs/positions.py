"""Works out a waiting job's position in its queue: by priority, then by its user's turn, then by arrival.

This is the order of `scheduler/order.py`, counted without reading every job. A test checks that the two agree.
"""

import bisect
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

from sqlalchemy import bindparam, exists, func, or_, select

from raygate.domain.config import Queue
from raygate.domain.jobs.records import Job
from raygate.scheduler.snapshot import User
from raygate.store.db.database import Tx
from raygate.store.db.tables import attempts, jobs
from raygate.store.jobs.attempts import last_turn
from raygate.store.jobs.kept_clusters import IS_KEPT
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
_STARVES_BEHIND_LATER_JOB = select(jobs.c.seq).where(
    jobs.c.seq == bindparam("oldest"),
    jobs.c.created_at <= bindparam("starving_since"),
    jobs.c.not_before <= bindparam("starving_since"),
    exists().where(
        *(attempts.c[name] == bindparam(name) for name in ("queue", "project", "user")),
        attempts.c.admitted_at == bindparam("last_turn"),
        attempts.c.backfilled.is_(None),
        attempts.c.job > bindparam("oldest"),
        or_(attempts.c.ended_at.is_(None), IS_KEPT),
    ),
)


class _Order:
    """The order of one queue's waiting jobs, kept as one line of jobs for each priority and user."""

    def __init__(self, tx: Tx, queues: Mapping[str, Queue], queue: str) -> None:
        self._tx, self._queue = tx, queue
        self._starving_since = time.time() - queues[queue].starvation_timeout if queue in queues else 0
        self._lines: dict[int, dict[User, tuple[int, int]]] = defaultdict(dict)
        for priority, project, user, count, oldest in tx.execute(_LINES, {"queue": queue}):
            self._lines[priority][User(project, user)] = (count, oldest)
        self._turns: dict[int, list[User]] = {}
        self._coming_turns: dict[User, tuple[int, ...]] = {}
        """For each user who waits at a priority in `_turns`: a sort key of the last turn that they will take there."""

    @property
    def priorities(self) -> list[int]:
        """The priorities at which jobs wait, highest first."""
        return list(self._lines)

    def users(self, priority: int) -> list[User]:
        """List the users who have jobs waiting at this priority, in the order of their turns."""
        if priority in self._lines and priority not in self._turns:
            for each in self.priorities:
                if each >= priority and each not in self._turns:
                    self._sort(each)
        return self._turns.get(priority, [])

    def _sort(self, priority: int) -> None:
        """Work out the turns at one priority. Those at all higher ones must be known, since they come first."""
        lines = self._lines[priority]

        def key(user: User) -> tuple[tuple[int, ...], float, int]:
            coming, oldest = self._coming_turns.get(user, ()), lines[user][1]
            return coming, 0 if coming else self._last_turn(priority, user, oldest), oldest

        users = self._turns[priority] = sorted(lines, key=key) if len(lines) > 1 else list(lines)
        self._coming_turns |= {user: (-priority, lines[user][0], rank) for rank, user in enumerate(users)}

    def _last_turn(self, priority: int, user: User, oldest: int) -> float:
        """Return when the user's last turn was. It does not count while a later job has it and the oldest starves."""
        if (at := last_turn(self._tx, self._queue, *user)) is None:
            return -math.inf
        values = {"oldest": oldest, "starving_since": self._starving_since, "last_turn": at}
        starves = self._tx.execute(_STARVES_BEHIND_LATER_JOB, _line(self._queue, priority, user) | values).first()
        return -math.inf if starves else at

    def position(self, priority: int, user: User, own_ahead: int) -> int:
        """Return the position, from 1, of a job that has `own_ahead` jobs of its user and priority before it."""
        ahead = sum(count for higher, lines in self._lines.items() if higher > priority for count, _ in lines.values())
        rounds = own_ahead + 1
        for other in self.users(priority):
            rounds -= other == user
            ahead += min(rounds, self._lines[priority][other][0])
        return ahead + 1


def of(tx: Tx, queues: Mapping[str, Queue], waiting: Iterable[Job]) -> dict[int, int]:
    """Return each waiting job's position in its queue, by job number. The first position is 1."""
    lines = defaultdict(list)
    for job in waiting:
        lines[job.queue, job.priority, User(job.project, job.user)].append(job.seq)
    orders = {queue: _Order(tx, queues, queue) for queue in {queue for queue, _, _ in lines}}
    found = {}
    for (queue, priority, user), seqs in lines.items():
        span = _line(queue, priority, user) | {"first": min(seqs), "last": max(seqs)}
        before = tx.execute(_BEFORE, span).scalar_one()
        between = tx.execute(_BETWEEN, span).scalars().all() if len(seqs) > 1 else []
        for seq in seqs:
            found[seq] = orders[queue].position(priority, user, before + bisect.bisect_left(between, seq))
    return found


def first(tx: Tx, queues: Mapping[str, Queue], queue: str, project: str | None, limit: int) -> list[int]:
    """Return the numbers of the first jobs that wait in a queue, in order, of one project or of all."""
    order, found = _Order(tx, queues, queue), list[int]()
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
