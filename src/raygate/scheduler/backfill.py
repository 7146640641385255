"""Quota that is reserved for starving jobs, and for how long other jobs may use it meanwhile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raygate.scheduler.quota import Amounts, QueueUsage, empty_usages
from raygate.scheduler.snapshot import Lane, Running, Snapshot

_MOST_PASSED = 32  # How many reservations a backfill may pass. Each costs a walk through the running jobs.


@dataclass
class _Reservation:
    """Quota that is set aside for one starving job."""

    usage: QueueUsage
    need: Amounts
    lane: Lane
    needed_at: float | None = None

    def competes_with(self, usage: QueueUsage, need: Amounts) -> bool:
        """Return whether this reservation is in the same cohort as `usage`, and shares a resource with `need`."""
        return self.usage.cohort is usage.cohort and not self.need.keys().isdisjoint(need)

    def may_evict(self, attempt: Running) -> bool:
        """Return whether the queue's preemption policy lets the starving job evict this running attempt."""
        rules = self.usage.queue.preemption
        if attempt.queue != self.usage.name:
            return rules.reclaim != "never"
        return rules.within_queue != "never" and attempt.priority < self.lane.priority


class Reservations:
    """The reservations that one pass has made, in the order of their jobs."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._running = snapshot.running
        self._now = now
        self._made: dict[object, _Reservation] = {}

    def add(self, kind: object, usage: QueueUsage, need: Amounts, lane: Lane) -> None:
        """Reserve `need` in the queue for a starving job.

        Jobs of one `kind` need the same quota, so one reservation stands for them all.
        """
        usage.reserve(need)
        self._made.setdefault(kind, _Reservation(usage, need, lane))

    def deadline_for(self, usage: QueueUsage, need: Amounts, lane: Lane) -> float | None:
        """Return when the reserved quota that `need` draws on must be free again.

        Returns None if a job of the lane may not have it, or might not be gone by then.
        """
        passed = [other for other in self._made.values() if other.competes_with(usage, need)]
        if len(passed) > _MOST_PASSED:
            return None
        deadline = math.inf
        for place, other in enumerate(passed):
            if not other.usage.queue.backfill:
                return None
            deadline = min(deadline, self._needed_at(other, passed[:place]))
            if self._now + _longest_stay(lane) > deadline:
                return None
        return deadline

    def _needed_at(self, own: _Reservation, before: Sequence[_Reservation]) -> float:
        """Estimate when a starving job could start, and so needs its reserved quota.

        Running jobs are assumed to last until their time limit. A job without one might end at once.
        """
        if own.needed_at is None:
            ahead = [other for other in before if other.competes_with(own.usage, own.need)]
            first_ahead = min((other.needed_at or 0 for other in ahead), default=math.inf)
            own.needed_at = fits_at = self._fits_at(own, ())
            # Unless it can be backfilled itself, it waits until it fits beside the jobs ahead, or one of them starts.
            if ahead and fits_at + _longest_stay(own.lane) > first_ahead:
                own.needed_at = min(self._fits_at(own, ahead), max(fits_at, first_ahead))
        return own.needed_at

    def _fits_at(self, own: _Reservation, beside: Sequence[_Reservation]) -> float:
        """Return when the starving job would fit beside the given reservations, as running jobs hit their limits."""
        usages = empty_usages({member.name: member.queue for member in own.usage.cohort.members})
        staying = [
            (attempt.limit_at, usages[attempt.queue], usages[attempt.queue].need(attempt.flavor, attempt.charge))
            for attempt in self._running
            if attempt.limit_at and attempt.queue in usages and not (attempt.terminating or own.may_evict(attempt))
        ]
        for _, usage, held in staying:
            usage.take(held)
        for other in beside:
            usages[other.usage.name].reserve(other.need)
        moment = self._now
        for limit_at, usage, held in sorted(staying, key=lambda each: each[0]):
            if not usages[own.usage.name].lacks(own.need):
                break
            usage.release(held)
            moment = max(moment, limit_at)
        return moment


def _longest_stay(lane: Lane) -> float:
    """Return the most seconds for which a job of the lane can occupy quota, or infinity if it has no time limit."""
    return math.inf if lane.time_limit is None else lane.time_limit + lane.margin
