"""Tracks each queue's and cohort's use of quota. Amounts are whole thousandths, so that sums are exact."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from raygate.domain.capacity.views import QuotaUse
from raygate.domain.config import Queue, Quota
from raygate.domain.quantities import Resources, format_amount
from raygate.scheduler.snapshot import Running

FlavorResource = tuple[str, str]
Amounts = dict[FlavorResource, int]

_NO_CAP = 2**128


@lru_cache(maxsize=4096)
def _thousandths(amount: float) -> int:
    # In two parts, since a float times 1000 is no longer exact for terabytes.
    return int(amount) * 1000 + round(amount % 1 * 1000)


def show(key: FlavorResource, amount: int) -> str:
    """Format an amount in thousandths for a message, in the units of its resource."""
    return format_amount(key[1], amount / 1000)


@dataclass(slots=True)
class CohortUsage:
    """How much quota a cohort's queues lend in all (`size`), and how much of that is taken (`drawn`).

    A queue without a cohort has one of these to itself.
    """

    members: list["QueueUsage"] = field(default_factory=list)
    size: Amounts = field(default_factory=lambda: defaultdict(int))
    drawn: Amounts = field(default_factory=lambda: defaultdict(int))


@dataclass(slots=True)
class _Balance:
    """One queue's quota and usage of one resource on one flavor."""

    nominal: int
    unlent: int
    """The part of `nominal` that the lending limit keeps from the cohort."""
    cap: int
    """`nominal` plus the borrowing limit."""
    used: int = 0
    reserved: int = 0
    """The quota that is set aside for a starving job, on top of `used`."""

    @classmethod
    def of(cls, quota: Quota) -> "_Balance":
        nominal = _thousandths(quota.nominal)
        unlent = 0 if quota.lending_limit is None else nominal - _thousandths(quota.lending_limit)
        cap = _NO_CAP if quota.borrowing_limit is None else nominal + _thousandths(quota.borrowing_limit)
        return cls(nominal, unlent, cap)

    def reserved_draw(self) -> int:
        """Return how much of the cohort's lent quota the reservation would take."""
        return max(0, min(self.used + self.reserved, self.cap) - max(self.used, self.unlent))


class QueueUsage:
    """One queue's use of its quota. A resource that the quota leaves out is neither counted, lent nor borrowed."""

    def __init__(self, name: str, queue: Queue, cohort: CohortUsage) -> None:
        self.name = name
        self.queue = queue
        self.cohort = cohort
        self.balances = {
            (flavor, resource): _Balance.of(quota)
            for flavor, quotas in queue.quota.items()
            for resource, quota in quotas.items()
        }
        cohort.members.append(self)
        for key, balance in self.balances.items():
            cohort.size[key] += balance.nominal - balance.unlent

    def need(self, flavor: str, charge: Resources) -> Amounts:
        """Return the part of a charge that this queue's quota limits."""
        return {
            (flavor, resource): _thousandths(amount)
            for resource, amount in charge.items()
            if amount and (flavor, resource) in self.balances
        }

    def booked_by(self, attempts: Iterable[Running]) -> Amounts:
        """Sum the quota that these attempts occupy, for the resources that this queue limits."""
        held: Amounts = defaultdict(int)
        for attempt in attempts:
            for resource, amount in attempt.charge.items():
                held[attempt.flavor, resource] += _thousandths(amount)
        return {key: amount for key, amount in held.items() if key in self.balances}

    def flavors(self, charges: Mapping[str, Resources]) -> dict[str, Amounts]:
        """Return what a job needs on each flavor that could ever hold it, in the queue's order."""
        needs = {flavor: self.need(flavor, charges[flavor]) for flavor in self.queue.quota if flavor in charges}
        return {flavor: need for flavor, need in needs.items() if not self._over_maximum(need)}

    def take(self, need: Amounts, sign: int = 1) -> None:
        """Add `need` to the usage of the queue and of its cohort."""
        for key, amount in need.items():
            balance = self.balances[key]
            before = max(balance.used, balance.unlent)
            balance.used += sign * amount
            self.cohort.drawn[key] += max(balance.used, balance.unlent) - before

    def release(self, need: Amounts) -> None:
        """Subtract `need` from the usage of the queue and of its cohort."""
        self.take(need, -1)

    def reserve(self, need: Amounts) -> None:
        """Reserve `need` for a starving job, even if it is not free yet.

        Neither this queue's other jobs nor the cohort's borrowers may then take it.
        """
        for key, amount in need.items():
            # Starving jobs start one after another, so quota for the largest is enough.
            self.balances[key].reserved = max(self.balances[key].reserved, amount)

    def most(self, key: FlavorResource) -> int:
        """Return how much of a resource the queue could use if the whole cohort were idle."""
        balance = self.balances[key]
        return min(balance.cap, balance.unlent + self.cohort.size[key])

    def free(self, key: FlavorResource, reserved_by_others: int = 0) -> int:
        """Return how much more of a resource the queue could take now, with borrowing and without reserved quota."""
        balance = self.balances[key]
        used = balance.used + balance.reserved
        in_cohort = self.cohort.size[key] - self.cohort.drawn[key] - reserved_by_others
        if balance.reserved:
            in_cohort -= balance.reserved_draw()
        return max(0, balance.unlent - used) + max(0, min(in_cohort, balance.cap - max(used, balance.unlent)))

    def lacks(self, need: Amounts) -> list[FlavorResource]:
        """Return the resources of which less is free than `need`."""
        return [key for key, amount in need.items() if not self._has(key, amount)]

    def lacks_unreserved(self, need: Amounts) -> bool:
        """Return whether `need` would fail to fit even if no quota were reserved."""
        for key, amount in need.items():
            balance = self.balances[key]
            draw = max(balance.used + amount, balance.unlent) - max(balance.used, balance.unlent)
            if balance.used + amount > balance.cap or draw > max(0, self.cohort.size[key] - self.cohort.drawn[key]):
                return True
        return False

    def borrows(self, need: Amounts) -> bool:
        """Return whether the queue would exceed its nominal quota with `need` added."""
        return any(self.balances[key].used + amount > self.balances[key].nominal for key, amount in need.items())

    def within_nominal(self, need: Amounts) -> bool:
        """Return whether `need` would fit the queue's nominal quota if nothing else ran."""
        return all(amount <= self.balances[key].nominal for key, amount in need.items())

    def borrowed(self, key: FlavorResource) -> int:
        """Return by how much the queue exceeds its nominal quota of a resource."""
        balance = self.balances.get(key)
        return max(0, balance.used - balance.nominal) if balance else 0

    def share(self, extra: Amounts | None = None) -> float:
        """Return the largest fraction that the queue borrows of any lent resource, divided by its weight."""
        borrowed: dict[str, int] = defaultdict(int)
        for key, balance in self.balances.items():
            if (above := balance.used + (extra or {}).get(key, 0) - balance.nominal) > 0:
                borrowed[key[1]] += above
        weight = _thousandths(self.queue.weight)
        largest = 0.0
        for resource, amount in borrowed.items():
            lent = sum(size for key, size in self.cohort.size.items() if key[1] == resource)
            largest = max(largest, amount * 1000 / (lent * weight) if lent and weight else math.inf)
        return largest

    def why_never(self, charges: Mapping[str, Resources]) -> str:
        """Explain why no flavor could ever hold a job with these charges."""
        problems = []
        for flavor in self.queue.quota:
            need = self.need(flavor, charges.get(flavor, {}))
            for key in self._over_maximum(need):
                most, nominal = self.most(key), self.balances[key].nominal
                parts = f" ({show(key, nominal)} of its own and {show(key, most - nominal)} borrowed)"
                problems.append(
                    f"on flavor {flavor}, it needs {show(key, need[key])} {key[1]} and queue {self.name} "
                    f"has at most {show(key, most)}{parts if most > nominal else ''}"
                )
        return "; ".join(problems) or f"queue {self.name} has no quota on flavor {' or '.join(charges)}"

    def _over_maximum(self, need: Amounts) -> list[FlavorResource]:
        """Return the resources of which `need` asks for more than the queue could ever use."""
        return [key for key, amount in need.items() if amount > self.most(key)]

    def _has(self, key: FlavorResource, amount: int) -> bool:
        """Return whether the queue can take this amount now, without borrowing what other queues have reserved."""
        if amount > self.free(key):
            return False
        if not self.borrows({key: amount}):
            return True
        others = (other.balances.get(key) for other in self.cohort.members if other is not self)
        return amount <= self.free(key, sum(other.reserved_draw() for other in others if other and other.reserved))


def empty_usages(queues: Mapping[str, Queue]) -> dict[str, QueueUsage]:
    """Create an empty QueueUsage for each queue, by name. The queues of one cohort share a CohortUsage."""
    cohorts: dict[str, CohortUsage] = defaultdict(CohortUsage)
    return {
        name: QueueUsage(name, queue, cohorts[queue.cohort] if queue.cohort else CohortUsage())
        for name, queue in queues.items()
    }


def cohorts_of(queues: Mapping[str, Queue], names: Collection[str]) -> dict[str, Queue]:
    """Return the named queues and all queues that share a cohort with one of them.

    No other queue affects what they admit.
    """
    cohorts = {queues[name].cohort for name in names if name in queues} - {None}
    return {name: queue for name, queue in queues.items() if name in names or queue.cohort in cohorts}


def never_fits(queues: Mapping[str, Queue], queue: str, charges: Mapping[str, Resources]) -> str | None:
    """Explain why a job could not be admitted even if its cohort were idle, or return None if it could.

    `charges` holds the job's charge on each flavor.
    """
    if queue not in queues:
        return f"queue {queue} is not configured"
    usage = empty_usages(cohorts_of(queues, [queue]))[queue]
    return None if usage.flavors(charges) else usage.why_never(charges)


def quota_use(queues: Mapping[str, Queue], running: Iterable[Running]) -> dict[str, list[QuotaUse]]:
    """Report each queue's nominal, used and borrowed quota for every flavor and resource."""
    usages = empty_usages(queues)
    for attempt in running:
        if usage := usages.get(attempt.queue):
            usage.take(usage.need(attempt.flavor, attempt.charge))
    return {
        name: [
            QuotaUse(
                flavor=key[0],
                resource=key[1],
                nominal=balance.nominal / 1000,
                used=balance.used / 1000,
                borrowed=usage.borrowed(key) / 1000,
            )
            for key, balance in usage.balances.items()
        ]
        for name, usage in usages.items()
    }
