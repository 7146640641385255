"""What the native API answers of schedules. Plain dataclasses, like those of `views`."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from raygate.domain.states import JobState


@dataclass(frozen=True, kw_only=True)
class TickInfo:
    """One of a schedule's times, or a run by hand, and what came of it."""

    at: datetime
    outcome: str
    """One of submitted, waiting, skipped and refused."""
    reason: str
    job: str | None
    state: JobState | None
    """Of its job, unless that has been removed."""


@dataclass(frozen=True, kw_only=True)
class ScheduleInfo:
    name: str
    project: str
    user: str
    """Who set it last. Its jobs are theirs."""
    cron: str
    timezone: str
    overlap: str
    command: str
    paused: bool
    reason: str
    """Why it is paused."""
    problem: str
    """Why its latest job was refused, or why the gateway paused it. Empty while all is well."""
    next_times: list[datetime]
    """The next five, in its own time zone. Empty while it is paused."""
    last_job: str | None
    last_state: JobState | None
    updated_at: datetime
    spec: dict[str, Any] | None = None
    """Its job, without the values of `env_vars`. Lists leave it out."""
