"""Who may use how much. All amounts here are whole thousandths, so that sums are exact."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from raygate.domain.config import Queue, Quota
from raygate.domain.quantities import Resources, format_amount
from raygate.domain.views import QuotaUse
from raygate.scheduler.snapshot import Running

Key = tuple[str, str]
"""A flavor and a resource."""
Need = dict[Key, int]

_NO_CAP = 2**128


@lru_cache(maxsize=4096)
def _thousandths(amount: float) -> int:
    # In two parts, since a float times 1000 is no longer exact for terabytes.
    return int(amount) * 1000 + round(amount % 1 * 1000)


def show(key: Key, amount: int) -> str:
    return format_amount(key[1], amount / 1000)


@dataclass(slots=True)
class Pool:
    """What the queues of one cohort lend. A queue without a cohort has a pool to itself."""

    members: list["Account"] = field(default_factory=list)
    size: Need = field(default_factory=lambda: defaultdict(int))
    drawn: Need = field(default_factory=lambda: defaultdict(int))


@dataclass(slots=True)
class _Balance:
    nominal: int
    unlent: int
    cap: int
    used: int = 0
    promised: int = 0
    """Set aside for a starving job, on top of `used`."""

    @classmethod
    def of(cls, quota: Quota) -> "_Balance":
        nominal = _thousandths(quota.nominal)
        unlent = 0 if quota.lending_limit is None else nominal - _thousandths(quota.lending_limit)
        cap = _NO_CAP if quota.borrowing_limit is None else nominal + _thousandths(quota.borrowing_limit)
        return cls(nominal, unlent, cap)

    def promised_draw(self) -> int:
        return max(0, min(self.used + self.promised, self.cap) - max(self.used, self.unlent))


class Account:
    """One queue's use of its quota. A resource that the quota leaves out is neither counted, lent nor borrowed."""

    def __init__(self, name: str, queue: Queue, pool: Pool) -> None:
        self.name = name
        self.queue = queue
        self.pool = pool
        self.balances = {
            (flavor, resource): _Balance.of(quota)
            for flavor, quotas in queue.quota.items()
            for resource, quota in quotas.items()
        }
        pool.members.append(self)
        for key, balance in self.balances.items():
            pool.size[key] += balance.nominal - balance.unlent

    def need(self, flavor: str, charge: Resources) -> Need:
        return {
            (flavor, resource): _thousandths(amount)
            for resource, amount in charge.items()
            if amount and (flavor, resource) in self.balances
        }

    def held_by(self, attempts: Iterable[Running]) -> Need:
        held: Need = defaultdict(int)
        for attempt in attempts:
            for resource, amount in attempt.charge.items():
                held[attempt.flavor, resource] += _thousandths(amount)
        return {key: amount for key, amount in held.items() if key in self.balances}

    def choices(self, charges: Mapping[str, Resources]) -> dict[str, Need]:
        """The flavors that could ever hold a job, in the queue's order."""
        needs = {flavor: self.need(flavor, charges[flavor]) for flavor in self.queue.quota if flavor in charges}
        return {flavor: need for flavor, need in needs.items() if not self._beyond_reach(need)}

    def take(self, need: Need, sign: int = 1) -> None:
        for key, amount in need.items():
            balance = self.balances[key]
            before = max(balance.used, balance.unlent)
            balance.used += sign * amount
            self.pool.drawn[key] += max(balance.used, balance.unlent) - before

    def release(self, need: Need) -> None:
        self.take(need, -1)

    def promise(self, need: Need) -> None:
        """Keep `need` from this queue's other jobs and from the cohort's borrowers, though it is not free yet."""
        for key, amount in need.items():
            # Starving jobs start one after another, so room for the largest is enough.
            self.balances[key].promised = max(self.balances[key].promised, amount)

    def most(self, key: Key) -> int:
        """What the queue could use if the whole cohort were idle."""
        balance = self.balances[key]
        return min(balance.cap, balance.unlent + self.pool.size[key])

    def free(self, key: Key, spoken_for: int = 0) -> int:
        balance = self.balances[key]
        used = balance.used + balance.promised
        in_pool = self.pool.size[key] - self.pool.drawn[key] - spoken_for
        if balance.promised:
            in_pool -= balance.promised_draw()
        return max(0, balance.unlent - used) + max(0, min(in_pool, balance.cap - max(used, balance.unlent)))

    def lacks(self, need: Need) -> list[Key]:
        return [key for key, amount in need.items() if not self._has(key, amount)]

    def borrows(self, need: Need) -> bool:
        """Whether the queue would be above nominal with `need` added."""
        return any(self.balances[key].used + amount > self.balances[key].nominal for key, amount in need.items())

    def within_nominal(self, need: Need) -> bool:
        """Whether `need` alone is."""
        return all(amount <= self.balances[key].nominal for key, amount in need.items())

    def borrowed(self, key: Key) -> int:
        balance = self.balances.get(key)
        return max(0, balance.used - balance.nominal) if balance else 0

    def share(self, extra: Need | None = None) -> float:
        """The largest part of any lent resource that the queue borrows, over its weight."""
        borrowed: dict[str, int] = defaultdict(int)
        for key, balance in self.balances.items():
            if (above := balance.used + (extra or {}).get(key, 0) - balance.nominal) > 0:
                borrowed[key[1]] += above
        weight = _thousandths(self.queue.weight)
        largest = 0.0
        for resource, amount in borrowed.items():
            lent = sum(size for key, size in self.pool.size.items() if key[1] == resource)
            largest = max(largest, amount * 1000 / (lent * weight) if lent and weight else math.inf)
        return largest

    def why_never(self, charges: Mapping[str, Resources]) -> str:
        """For a job that has no choices."""
        problems = []
        for flavor in self.queue.quota:
            need = self.need(flavor, charges.get(flavor, {}))
            for key in self._beyond_reach(need):
                most, nominal = self.most(key), self.balances[key].nominal
                parts = f" ({show(key, nominal)} of its own and {show(key, most - nominal)} borrowed)"
                problems.append(
                    f"on flavor {flavor}, it needs {show(key, need[key])} {key[1]} and queue {self.name} "
                    f"has at most {show(key, most)}{parts if most > nominal else ''}"
                )
        return "; ".join(problems) or f"queue {self.name} has no quota on flavor {' or '.join(charges)}"

    def _beyond_reach(self, need: Need) -> list[Key]:
        return [key for key, amount in need.items() if amount > self.most(key)]

    def _has(self, key: Key, amount: int) -> bool:
        if amount > self.free(key):
            return False
        if not self.borrows({key: amount}):
            return True
        others = (other.balances.get(key) for other in self.pool.members if other is not self)
        return amount <= self.free(key, sum(other.promised_draw() for other in others if other and other.promised))


def open_accounts(queues: Mapping[str, Queue]) -> dict[str, Account]:
    pools: dict[str, Pool] = defaultdict(Pool)
    return {
        name: Account(name, queue, pools[queue.cohort] if queue.cohort else Pool()) for name, queue in queues.items()
    }


def never_fits(queues: Mapping[str, Queue], queue: str, charges: Mapping[str, Resources]) -> str | None:
    """Why a job with these charges by flavor could not be admitted even to an idle cohort, or None if it could."""
    if queue not in queues:
        return f"queue {queue} is not configured"
    account = open_accounts(queues)[queue]
    return None if account.choices(charges) else account.why_never(charges)


def quota_use(queues: Mapping[str, Queue], running: Iterable[Running]) -> dict[str, list[QuotaUse]]:
    accounts = open_accounts(queues)
    for attempt in running:
        if account := accounts.get(attempt.queue):
            account.take(account.need(attempt.flavor, attempt.charge))
    return {
        name: [
            QuotaUse(
                flavor=key[0],
                resource=key[1],
                nominal=balance.nominal / 1000,
                used=balance.used / 1000,
                borrowed=account.borrowed(key) / 1000,
            )
            for key, balance in account.balances.items()
        ]
        for name, account in accounts.items()
    }
