"""What the scheduler is given, and what it decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raygate.domain.config import Cohort, Queue
from raygate.domain.quantities import Resources
from raygate.domain.states import QueueMode


@dataclass(frozen=True)
class Waiting:
    job: int
    """Grows with arrival. A job keeps it when it returns to the queue."""
    since: float
    """When it began to wait. A preemption must not move it: that is what ends a circle of evictions."""


@dataclass(frozen=True, kw_only=True)
class Lane:
    """Waiting jobs that differ only in arrival, so that a pass need see just the first few of each kind."""

    key: str
    queue: str
    user: str
    priority: int
    charges: Mapping[str, Resources]
    """What one of its jobs would be charged, for each flavor that it can use."""
    jobs: Sequence[Waiting]
    """Oldest first: all of them, or at least as many as one pass may admit."""


@dataclass(frozen=True, kw_only=True)
class Running:
    """An attempt that holds quota."""

    job: int
    queue: str
    user: str
    priority: int
    flavor: str
    charge: Resources
    admitted_at: float
    leaving: bool = False
    """It was told to end. Its quota stays taken until it has."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    queues: Mapping[str, Queue]
    cohorts: Mapping[str, Cohort] = field(default_factory=dict)
    modes: Mapping[str, QueueMode] = field(default_factory=dict)
    """A queue that is left out is open."""
    lanes: Sequence[Lane] = ()
    running: Sequence[Running] = ()
    """After a reload, some may name a queue or a flavor that is no longer configured."""
    last_turns: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """By queue and user: when that user last had a job admitted."""


@dataclass(frozen=True)
class Admission:
    job: int
    lane: str
    flavor: str


@dataclass(frozen=True)
class Eviction:
    job: int
    reason: str


@dataclass(frozen=True)
class Plan:
    admissions: list[Admission]
    """In the order decided."""
    evictions: list[Eviction]
    reasons: dict[str, str]
    """By lane key: why the first job that is left in the lane waits."""
