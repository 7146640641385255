"""The scheduler's input and output, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raygate.domain.config import Cohort, Queue
from raygate.domain.quantities import Resources
from raygate.domain.states import QueueMode


class User(NamedTuple):
    """Who submitted a job. Equal names in two projects are two users."""

    project: str
    name: str


class Waiting(NamedTuple):
    job: int
    """The job's number, in order of arrival. It keeps the number when it returns to the queue."""
    since: float
    """When it began to wait. A preemption must not reset this, or jobs could preempt each other for ever."""


@dataclass(frozen=True, kw_only=True)
class Lane:
    """Waiting jobs of one user that differ only in arrival, so that a pass needs only the first few."""

    key: str
    queue: str
    user: User
    priority: int
    charges: Mapping[str, Resources]
    """What one of its jobs would be charged, for each flavor that it can use."""
    jobs: Sequence[Waiting]
    """The first few, oldest first. `Decisions.exhausted` says when they were too few."""
    time_limit: float | None = None
    """For how many seconds one of its jobs may run."""
    margin: float = 0
    """For how many more it may hold quota, while it starts and stops."""


@dataclass(frozen=True, kw_only=True)
class Running:
    """An attempt that holds quota."""

    job: int
    queue: str
    user: User
    priority: int
    flavor: str
    charge: Resources
    admitted_at: float
    terminating: bool = False
    """It was told to end. Its quota stays taken until it has."""
    limit_at: float | None = None
    """When its time limit runs out, at the earliest."""
    backfilled: bool = False


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    queues: Mapping[str, Queue]
    cohorts: Mapping[str, Cohort] = field(default_factory=dict)
    modes: Mapping[str, QueueMode] = field(default_factory=dict)
    """A queue that is left out is open."""
    lanes: Sequence[Lane] = ()
    running: Sequence[Running] = ()
    """After a reload, some may name a queue or a flavor that is no longer configured."""
    last_turns: Mapping[tuple[str, User], float] = field(default_factory=dict)
    """By queue and user: when that user last had a job admitted."""


@dataclass(frozen=True)
class Admission:
    job: int
    lane: str
    flavor: str
    deadline: float | None = None
    """Set for a backfill: when the job that it passes needs the quota."""

    @property
    def backfilled(self) -> bool:
        """Return whether it uses quota that is reserved for another job. If so, it takes no turn."""
        return self.deadline is not None


@dataclass(frozen=True)
class Eviction:
    job: int
    reason: str


@dataclass(frozen=True)
class Decisions:
    admissions: list[Admission]
    """In the order decided."""
    evictions: list[Eviction]
    reasons: dict[str, str]
    """By lane key: why the first job that is left in the lane waits."""
    exhausted: set[str]
    """The lanes whose given jobs the pass used up. If one has more jobs, schedule again with them."""
