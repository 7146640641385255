"""Chooses the jobs to preempt so that a waiting job fits."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, takewhile

from raygate.scheduler.quota import Amounts, FlavorResource, QueueUsage
from raygate.scheduler.snapshot import Running


@dataclass(frozen=True, eq=False)
class Candidate:
    """A job that holds quota and could be preempted."""

    job: int
    usage: QueueUsage
    priority: int
    need: Amounts
    admitted_at: float = math.inf
    loan: int | None = None
    """The job's index among its queue's loans, if this pass admitted it on borrowed quota."""

    def order(self) -> tuple[float, ...]:
        """Return the sort key for preemption: jobs not yet started, then lowest priority, then latest admitted."""
        if self.loan is not None:
            return (0, -self.loan)
        return (1, self.priority, -self.admitted_at, -self.job)


class Candidates:
    """The jobs of one queue that could be preempted, with their total usage at each priority."""

    def __init__(self, usage: QueueUsage, running: Mapping[int, Sequence[Running]]) -> None:
        """Collect a queue's candidates from `running`, which maps each priority to its attempts."""
        self.usage = usage
        self.totals = {priority: Counter(usage.booked_by(attempts)) for priority, attempts in running.items()}
        self._running = running
        self._loans: list[Candidate] = []

    def add_loan(self, candidate: Candidate) -> None:
        """Add a job that this pass has admitted on borrowed quota. It is the first to be preempted."""
        self._loans.insert(0, candidate)
        self.totals.setdefault(candidate.priority, Counter()).update(candidate.need)

    def remove(self, candidate: Candidate) -> None:
        (self._started if candidate.loan is None else self._loans).remove(candidate)
        self.totals[candidate.priority].subtract(candidate.need)

    def below(self, priority: float, keys: Sequence[FlavorResource]) -> Iterator[Candidate]:
        """Yield the candidates under `priority` that use any of `keys`, in the order of preemption."""
        for candidate in chain(self._loans, takewhile(lambda each: each.priority < priority, self._started)):
            if candidate.priority < priority and any(key in candidate.need for key in keys):
                yield candidate

    @cached_property
    def _started(self) -> list[Candidate]:
        usage = self.usage
        by_queue = (
            Candidate(each.job, usage, each.priority, usage.need(each.flavor, each.charge), each.admitted_at)
            for each in chain.from_iterable(self._running.values())
        )
        return sorted(by_queue, key=Candidate.order)


class VictimSearch:
    """Finds the jobs to preempt for one job on one flavor. It leaves all usage as it found it."""

    def __init__(
        self, by_queue: Mapping[str, Candidates], usage: QueueUsage, need: Amounts, priority: int, since: float
    ) -> None:
        self._candidates = by_queue
        self._usage = usage
        self._need = need
        self._since = since
        self._short = usage.lacks(need)
        policy = usage.queue.preemption
        ceilings = {"never": -math.inf, "lower_priority": priority, "any": math.inf}
        self._own_ceiling = ceilings[policy.within_queue]
        self._others_ceiling = ceilings[policy.reclaim]
        self._reclaims = policy.reclaim != "never"

    def victims(self, fair: bool, may_borrow: bool) -> list[Candidate]:
        """Return a minimal set of jobs to preempt, or an empty list if even all candidates would not free enough."""
        usage, need = self._usage, self._need
        by_share = fair and self._reclaims
        within_nominal = usage.within_nominal(need)
        if not by_share and not within_nominal:
            return []
        below_nominal = all(usage.balances[key].used < usage.balances[key].nominal for key in self._short)
        borrowers = []
        if self._reclaims and (by_share or below_nominal):
            borrowers = [other for other in usage.cohort.members if other is not usage and self._borrows(other)]
        if not self._could_be_enough(borrowers):
            return []

        def fits_unborrowed() -> bool:
            return not usage.lacks(need) and not usage.borrows(need)

        fits = (lambda: not usage.lacks(need)) if may_borrow else fits_unborrowed
        if by_share:
            candidates: Iterator[Candidate] = chain(self._by_share(borrowers), self._own())
            if usage.borrows(need):
                # Shares shift with every eviction, so borrowers could evict each other in a circle. They cannot if a
                # job that was admitted while this one waited is safe from it.
                candidates = (each for each in candidates if each.admitted_at < self._since)
            if victims := _minimal_victims(candidates, fits):
                return victims
        if not within_nominal:
            return []
        if borrowers and below_nominal:
            candidates = chain(self._by_priority(borrowers), self._own())
            if victims := _minimal_victims(candidates, fits_unborrowed):
                return victims
        return _minimal_victims(self._own(), fits)

    def _borrows(self, other: QueueUsage) -> bool:
        """Return whether another queue borrows any resource that the waiting job lacks."""
        return any(other.borrowed(key) for key in self._short)

    def _could_be_enough(self, borrowers: list[QueueUsage]) -> bool:
        """Return whether preempting every candidate might free enough quota.

        It looks only at totals, so a hopeless job is ruled out cheaply.
        """
        ceilings = [(self._usage, self._own_ceiling), *((other, self._others_ceiling) for other in borrowers)]
        totals = [
            total
            for usage, ceiling in ceilings
            for priority, total in self._candidates[usage.name].totals.items()
            if priority < ceiling
        ]
        return bool(totals) and all(
            self._usage.free(key) + sum(total[key] for total in totals) >= self._need[key] for key in self._short
        )

    def _own(self) -> Iterator[Candidate]:
        """Return the candidates in the waiting job's own queue, in the order of preemption."""
        return self._candidates[self._usage.name].below(self._own_ceiling, self._short)

    def _on_loan(self, candidate: Candidate) -> bool:
        """Return whether the candidate uses a lacking resource that its queue borrows."""
        return any(candidate.usage.borrowed(key) for key in self._short if key in candidate.need)

    def _of(self, borrower: QueueUsage) -> Iterator[Candidate]:
        """Yield a queue's candidates that use borrowed quota, for as long as it still borrows."""
        for candidate in self._candidates[borrower.name].below(self._others_ceiling, self._short):
            if not self._borrows(borrower):
                return
            if self._on_loan(candidate):
                yield candidate

    def _by_priority(self, borrowers: list[QueueUsage]) -> Iterator[Candidate]:
        """Return the candidates of all borrowing queues, merged in the order of preemption."""
        return heapq.merge(*map(self._of, borrowers), key=Candidate.order)

    def _by_share(self, borrowers: list[QueueUsage]) -> Iterator[Candidate]:
        """Yield candidates from whichever queue has the highest share, while that exceeds the waiting job's queue's."""
        share = self._usage.share(self._need)
        candidates = {borrower: self._of(borrower) for borrower in borrowers}
        while candidates:
            highest = max(candidates, key=QueueUsage.share)
            if highest.share() <= share:
                return
            if candidate := next(candidates[highest], None):
                yield candidate
            else:
                del candidates[highest]


def _minimal_victims(candidates: Iterator[Candidate], fits: Callable[[], bool]) -> list[Candidate]:
    """Return a minimal list of candidates whose preemption makes `fits` true, or an empty list if there is none.

    It removes candidates until the job fits, then puts back, last first, each that the job can do without.
    """
    removed = []
    for candidate in candidates:
        candidate.usage.release(candidate.need)
        removed.append(candidate)
        if fits():
            break
    victims = []
    enough = bool(removed) and fits()
    for candidate in reversed(removed):
        candidate.usage.take(candidate.need)
        if enough and not fits():
            candidate.usage.release(candidate.need)
            victims.append(candidate)
    for candidate in victims:
        candidate.usage.take(candidate.need)
    return victims[::-1]
