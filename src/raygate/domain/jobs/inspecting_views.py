"""What the API answers about a job's use of resources, and about the difference between two jobs."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class ResourceUse:
    resource: str
    """`cpu` in cores, `gpu` in fully busy devices, or `memory` or `gpu_memory` in bytes."""
    booked: float | None
    now: float | None
    """None once the attempt has ended."""
    mean: float
    peak: float


@dataclass(frozen=True, kw_only=True)
class UsePoint:
    at: datetime
    peaks: dict[str, float]
    """By resource, from then until the next point."""


@dataclass(frozen=True, kw_only=True)
class JobUse:
    """What a job's latest attempt uses, or has used."""

    resources: list[ResourceUse]
    history: list[UsePoint]
    sampled_at: datetime | None
    note: str
    """Why figures are missing, or for how long its GPUs have been idle."""
    advice: str
    """What to book next time, if the job has ended and used little of what it booked."""
    kept_until: datetime | None
    """Set while the cluster of a failed job is kept for `exec`."""


@dataclass(frozen=True, kw_only=True)
class Change:
    section: str
    """One of command, code, packages, variables, arguments, cluster and options."""
    name: str
    before: str | None
    after: str | None
    """None where that job has no such thing. A private value reads `<redacted>`."""


@dataclass(frozen=True, kw_only=True)
class FileChange:
    path: str
    change: str
    """One of added, removed and changed."""
    lines: list[str]
    """The hunks of a unified diff."""
    note: str
    """Why there are no lines."""


@dataclass(frozen=True, kw_only=True)
class JobDiff:
    before: str
    after: str
    """The ids of the two jobs."""
    changes: list[Change]
    files: list[FileChange]
    notes: list[str]
    """What could not be compared."""
