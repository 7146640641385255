"""Orders the jobs within one queue: by priority, then by whose turn it is, then by arrival."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from raygate.scheduler.quota import Amounts
from raygate.scheduler.snapshot import Lane, Running, User, Waiting


@dataclass(frozen=True, eq=False)
class JobClass:
    """Jobs with the same queue, priority, size and time limit.

    If one of them does not fit then none does, so a pass checks that only once.
    """

    flavors: dict[str, Amounts]
    """What such a job needs on each flavor that could hold it, in the order to try."""


@dataclass(eq=False)
class Cursor:
    """A pass's position in one lane: `index` points to the next job to try."""

    lane: Lane
    job_class: JobClass
    index: int = 0

    @property
    def job(self) -> Waiting:
        return self.lane.jobs[self.index]


class LaneHeap:
    """One queue's lanes, ordered by whose first job goes next."""

    def __init__(
        self,
        cursors: Iterable[Cursor],
        running: list[Running],
        last_turns: Mapping[tuple[str, User], float],
        starving_since: float,
    ) -> None:
        self._running = running
        self._last_turns = last_turns
        self._starving_since = starving_since
        self._turns: dict[User, int] = {}
        self._turns_taken = 0
        self._added: Counter[User] = Counter()
        self._heap = [(self._sort_key(cursor), cursor) for cursor in cursors]
        heapq.heapify(self._heap)

    def first(self) -> Cursor | None:
        """Return the lane whose job goes next, or None if no lane is left."""
        while self._heap:
            key, cursor = self._heap[0]
            # A lane only ever moves back, so it is enough to refresh the one in front.
            if (current := self._sort_key(cursor)) == key:
                return cursor
            heapq.heapreplace(self._heap, (current, cursor))
        return None

    def drop_first(self) -> None:
        """Remove the first lane from this pass."""
        heapq.heappop(self._heap)

    def take_turn(self, user: User) -> None:
        """Move the user's lanes behind the other users'."""
        self._turns_taken += 1
        self._turns[user] = self._turns_taken

    def add_running(self, user: User) -> None:
        """Count one more job that this pass has placed for the user."""
        self._added[user] += 1

    def running_for(self, user: User) -> int:
        """Count the user's jobs in this queue: those that run, and those that this pass has placed."""
        return self._running_by_user[user] + self._added[user]

    @cached_property
    def _running_by_user(self) -> Counter[User]:
        return Counter([attempt.user for attempt in self._running])

    @cached_property
    def _latest(self) -> dict[User, Running]:
        """Each user's most recently admitted attempt, not counting backfilled ones."""
        in_order = sorted(self._running, key=attrgetter("admitted_at", "job"))
        return {attempt.user: attempt for attempt in in_order if not attempt.backfilled}

    def is_starving(self, cursor: Cursor) -> bool:
        """Return whether the lane's first job has waited for the queue's starvation timeout or longer."""
        return cursor.job.since <= self._starving_since

    def _sort_key(self, cursor: Cursor) -> tuple[float, ...]:
        lane = cursor.lane
        last_turn = self._last_turns.get((lane.queue, lane.user), -math.inf)
        if self.is_starving(cursor) and self._went_to_later_job(cursor, last_turn):
            last_turn = -math.inf
        return (-lane.priority, self._turns.get(lane.user, 0), last_turn, cursor.job.job)

    def _went_to_later_job(self, cursor: Cursor, last_turn: float) -> bool:
        """Return whether the user's last turn went to a job that is newer than this lane's first job.

        A starving job must not lose its turn that way.
        """
        latest = self._latest.get(cursor.lane.user)
        return latest is not None and latest.admitted_at >= last_turn and latest.job > cursor.job.job
