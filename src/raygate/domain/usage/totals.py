"""Adds up attempts' usage by day, and by each dimension that a report can be grouped by."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from raygate.domain.errors import Invalid
from raygate.domain.quantities import Resources
from raygate.domain.usage.days import DAY, day_at

BUILT_IN = ("user", "project", "queue", "flavor")
MOST_KEYS = 20
_LONGEST_KEY = 64
_LONGEST_VALUE = 200
_METADATA = "metadata."
_GIB = 2**30


class Totals(NamedTuple):
    """The summed usage and cost of some attempts."""

    attempts: int = 0
    cpu_hours: float = 0
    gpu_hours: float = 0
    memory_gib_hours: float = 0
    waiting_hours: float = 0
    cost: float = 0

    def plus(self, other: "Totals", sign: int = 1) -> "Totals":
        """Return the sum of these totals and `other`, or their difference if `sign` is -1."""
        return Totals._make(ours + sign * theirs for ours, theirs in zip(self, other, strict=True))


class Entry(NamedTuple):
    """The fields of an attempt from which its usage is worked out."""

    project: str
    user: str
    queue: str
    flavor: str
    charge: Resources
    metadata: dict[str, str]
    queued_at: float
    admitted_at: float
    ended_at: float
    """When the attempt ended, or the present time if it still runs."""
    attempt: int = 1
    """Its number, or 0 for the time for which a failed attempt's cluster was kept."""

    def by_day(self, price: Mapping[str, float]) -> Iterator[tuple[int, Totals]]:
        """Yield (day, totals) for each day on which the attempt occupied quota, at the given prices.

        The attempt itself and its wait are counted on the day of its admission.
        """
        amounts = self.charge | {"memory": self.charge.get("memory", 0) / _GIB}
        rate = sum(amount * price.get(name, 0) for name, amount in amounts.items())
        first, end = day_at(self.admitted_at), max(self.admitted_at, self.ended_at)
        for day in range(first, day_at(end) + 1):
            hours = (min(end, (day + 1) * DAY) - max(self.admitted_at, day * DAY)) / 3600
            cpu, gpu, memory = (hours * amounts.get(name, 0) for name in ("cpu", "gpu", "memory"))
            waited = max(self.admitted_at - self.queued_at, 0) / 3600 if day == first else 0
            yield day, Totals(int(day == first and self.attempt > 0), cpu, gpu, memory, waited, hours * rate)

    def labels(self) -> dict[str, str]:
        """Return the attempt's value in each dimension: its user, project, queue, flavor and metadata keys."""
        keys = itertools.islice((key for key in self.metadata if len(key) <= _LONGEST_KEY), MOST_KEYS)
        built_in = {name: getattr(self, name) for name in BUILT_IN}
        return built_in | {_METADATA + key: self.metadata[key][:_LONGEST_VALUE] for key in keys}


def dimension_of(by: str) -> str:
    """Return the dimension that a report's `by` names: a built-in one, or else a metadata key.

    Write `metadata.user` for a metadata key that has a built-in name.
    """
    if by.lower() in BUILT_IN:
        return by.lower()
    key = by.removeprefix(_METADATA)
    if not 0 < len(key) <= _LONGEST_KEY:
        raise Invalid(f"group by {', '.join(BUILT_IN)}, or a metadata key of up to {_LONGEST_KEY} characters")
    return _METADATA + key
