"""Quota that is reserved for starving jobs, and for how long other jobs may use it meanwhile."""

from dataclasses import dataclass
from functools import cached_property

from raygate.scheduler.quota import Amounts, QueueUsage, empty_usages
from raygate.scheduler.snapshot import Running, Snapshot


@dataclass
class _Reservation:
    snapshot: Snapshot
    usage: QueueUsage
    need: Amounts
    priority: int

    @cached_property
    def needed_at(self) -> float:
        """When its job could start, if every job in its way ran up to its time limit. Any other might end at once."""
        usages = empty_usages({member.name: member.queue for member in self.usage.cohort.members})
        staying = [
            (attempt.limit_at, usages[attempt.queue], usages[attempt.queue].need(attempt.flavor, attempt.charge))
            for attempt in self.snapshot.running
            if attempt.limit_at is not None and attempt.queue in usages and not self._may_go_early(attempt)
        ]
        for _, usage, held in staying:
            usage.take(held)
        moment = 0.0
        for limit_at, usage, held in sorted(staying, key=lambda each: each[0]):
            if not usages[self.usage.name].lacks(self.need):
                break
            usage.release(held)
            moment = limit_at
        return moment

    def _may_go_early(self, attempt: Running) -> bool:
        rules = self.usage.queue.preemption
        if attempt.queue != self.usage.name:
            return attempt.terminating or rules.reclaim != "never"
        return attempt.terminating or (rules.within_queue != "never" and attempt.priority < self.priority)


class Reservations:
    """Those of one pass."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._snapshot = snapshot
        self._now = now
        self._made: dict[object, _Reservation] = {}

    def add(self, usage: QueueUsage, need: Amounts, priority: int) -> None:
        usage.reserve(need)
        self._made.setdefault(
            (usage.name, priority, *need.items()), _Reservation(self._snapshot, usage, need, priority)
        )

    def can_spare(self, usage: QueueUsage, need: Amounts, seconds: float) -> bool:
        """Whether no reservation that `need` draws on is needed within so many seconds."""
        return all(
            other.usage.queue.backfill and self._now + seconds <= other.needed_at
            for other in self._made.values()
            if other.usage.cohort is usage.cohort and not other.need.keys().isdisjoint(need)
        )
