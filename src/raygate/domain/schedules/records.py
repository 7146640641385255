"""Schedules and their ticks as they are recorded."""

from dataclasses import dataclass
from enum import StrEnum


class TickOutcome(StrEnum):
    SUBMITTED = "submitted"
    WAITING = "waiting"  # For the schedule's last job to end, or to learn whether it has.
    SKIPPED = "skipped"
    REFUSED = "refused"  # The gateway did not accept its job.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    project: str
    name: str
    user: str
    """Who set it last. Its jobs are theirs."""
    cron: str
    timezone: str
    overlap: str
    command: str
    packages: dict[str, str]
    """As in a job."""
    paused: str | None
    """Why it is paused, if it is."""
    problem: str | None
    """Why its latest job was refused, or why the gateway paused it. Submitting, setting or resuming clears it."""
    next_at: float | None
    """The first tick that is not in its history yet. None while it is paused."""
    last_job: int | None
    updated_at: float


@dataclass(frozen=True, kw_only=True)
class Tick:
    id: int
    at: float
    outcome: TickOutcome
    reason: str
    job: int | None
    job_id: str | None
