"""Whom to evict so that a waiting job fits."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, takewhile

from raygate.scheduler.quota import Account, Key, Need
from raygate.scheduler.snapshot import Running


@dataclass(frozen=True, eq=False)
class Holder:
    """A job that holds quota and could lose it."""

    job: int
    account: Account
    priority: int
    need: Need
    admitted_at: float = math.inf
    loan: int | None = None
    """If it is only about to borrow: how many loans its queue got before it in this pass."""

    def order(self) -> tuple[float, ...]:
        """Who goes first: whoever has not started, then the lowest priority, then the least work lost."""
        if self.loan is not None:
            return (0, -self.loan)
        return (1, self.priority, -self.admitted_at, -self.job)


class Holders:
    """The jobs of one queue that could be evicted."""

    def __init__(self, account: Account, running: Mapping[int, Sequence[Running]]) -> None:
        """`running` is by priority."""
        self.account = account
        self.totals = {priority: Counter(account.held_by(attempts)) for priority, attempts in running.items()}
        self._running = running
        self._loans: list[Holder] = []

    def add_loan(self, holder: Holder) -> None:
        self._loans.insert(0, holder)
        self.totals.setdefault(holder.priority, Counter()).update(holder.need)

    def remove(self, holder: Holder) -> None:
        (self._started if holder.loan is None else self._loans).remove(holder)
        self.totals[holder.priority].subtract(holder.need)

    def below(self, priority: float, keys: Sequence[Key]) -> Iterator[Holder]:
        """Those that hold any of `keys`, in the order of eviction."""
        for holder in chain(self._loans, takewhile(lambda each: each.priority < priority, self._started)):
            if holder.priority < priority and any(key in holder.need for key in keys):
                yield holder

    @cached_property
    def _started(self) -> list[Holder]:
        account = self.account
        holders = (
            Holder(each.job, account, each.priority, account.need(each.flavor, each.charge), each.admitted_at)
            for each in chain.from_iterable(self._running.values())
        )
        return sorted(holders, key=Holder.order)


class Search:
    """The search for one job on one flavor. It leaves the accounts as it found them."""

    def __init__(
        self, holders: Mapping[str, Holders], account: Account, need: Need, priority: int, since: float
    ) -> None:
        self._holders = holders
        self._account = account
        self._need = need
        self._since = since
        self._short = account.lacks(need)
        policy = account.queue.preemption
        ceilings = {"never": -math.inf, "lower_priority": priority, "any": math.inf}
        self._own_ceiling = ceilings[policy.within_queue]
        self._others_ceiling = ceilings[policy.reclaim]
        self._reclaims = policy.reclaim != "never"

    def victims(self, fair: bool, may_borrow: bool) -> list[Holder]:
        """No more than are needed, and none if evicting all that may be evicted would not be enough."""
        account, need = self._account, self._need
        by_share = fair and self._reclaims
        within_nominal = account.within_nominal(need)
        if not by_share and not within_nominal:
            return []
        below_nominal = all(account.balances[key].used < account.balances[key].nominal for key in self._short)
        borrowers = []
        if self._reclaims and (by_share or below_nominal):
            borrowers = [other for other in account.pool.members if other is not account and self._borrows(other)]
        if not self._could_be_enough(borrowers):
            return []

        def fits_unborrowed() -> bool:
            return not account.lacks(need) and not account.borrows(need)

        fits = (lambda: not account.lacks(need)) if may_borrow else fits_unborrowed
        if by_share:
            candidates: Iterator[Holder] = chain(self._by_share(borrowers), self._own())
            if account.borrows(need):
                # Shares shift with every eviction, so borrowers could evict each other in a circle. They cannot if a
                # job that was admitted while this one waited is safe from it.
                candidates = (each for each in candidates if each.admitted_at < self._since)
            if victims := _fewest(candidates, fits):
                return victims
        if not within_nominal:
            return []
        if borrowers and below_nominal:
            candidates = chain(self._by_priority(borrowers), self._own())
            if victims := _fewest(candidates, fits_unborrowed):
                return victims
        return _fewest(self._own(), fits)

    def _borrows(self, other: Account) -> bool:
        return any(other.borrowed(key) for key in self._short)

    def _could_be_enough(self, borrowers: list[Account]) -> bool:
        """A bound from sums, so that a job with no hope costs nothing for each running attempt."""
        ceilings = [(self._account, self._own_ceiling), *((other, self._others_ceiling) for other in borrowers)]
        totals = [
            total
            for account, ceiling in ceilings
            for priority, total in self._holders[account.name].totals.items()
            if priority < ceiling
        ]
        return bool(totals) and all(
            self._account.free(key) + sum(total[key] for total in totals) >= self._need[key] for key in self._short
        )

    def _own(self) -> Iterator[Holder]:
        return self._holders[self._account.name].below(self._own_ceiling, self._short)

    def _on_loan(self, holder: Holder) -> bool:
        return any(holder.account.borrowed(key) for key in self._short if key in holder.need)

    def _of(self, borrower: Account) -> Iterator[Holder]:
        for holder in self._holders[borrower.name].below(self._others_ceiling, self._short):
            if not self._borrows(borrower):
                return
            if self._on_loan(holder):
                yield holder

    def _by_priority(self, borrowers: list[Account]) -> Iterator[Holder]:
        return heapq.merge(*map(self._of, borrowers), key=Holder.order)

    def _by_share(self, borrowers: list[Account]) -> Iterator[Holder]:
        """From whichever queue has the highest share, while that is above what the job's queue would have."""
        share = self._account.share(self._need)
        candidates = {borrower: self._of(borrower) for borrower in borrowers}
        while candidates:
            richest = max(candidates, key=Account.share)
            if richest.share() <= share:
                return
            if holder := next(candidates[richest], None):
                yield holder
            else:
                del candidates[richest]


def _fewest(candidates: Iterator[Holder], fits: Callable[[], bool]) -> list[Holder]:
    """Remove candidates until the job fits, then put back, last first, each that it can do without."""
    removed = []
    for holder in candidates:
        holder.account.release(holder.need)
        removed.append(holder)
        if fits():
            break
    victims = []
    enough = bool(removed) and fits()
    for holder in reversed(removed):
        holder.account.take(holder.need)
        if enough and not fits():
            holder.account.release(holder.need)
            victims.append(holder)
    for holder in victims:
        holder.account.take(holder.need)
    return victims[::-1]
