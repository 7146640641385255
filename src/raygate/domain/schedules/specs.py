"""A schedule as a user asks for it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, field_validator

from raygate.domain.jobs.specs import JobSpec
from raygate.domain.model import Model, ShortText
from raygate.domain.schedules.cron import check_cron, check_timezone


class ScheduleSpec(Model):
    """A job, and the times at which to submit it."""

    cron: Annotated[ShortText, AfterValidator(check_cron)]
    """When to run: minute, hour, day of the month, month and day of the week, or a nickname such as @daily."""
    timezone: Annotated[ShortText, AfterValidator(check_timezone)] = "UTC"
    overlap: Literal["skip", "queue", "replace"] = "skip"
    """What to do if the schedule's last job has not ended at a tick: skip the tick, wait for that job, or stop it."""
    paused: bool | None = None
    """Whether the schedule is paused. By default a new one is active, and an existing one stays as it is."""
    job: JobSpec

    @field_validator("job")
    @classmethod
    def _fit_for_ticks(cls, job: JobSpec) -> JobSpec:
        if job.id:
            raise ValueError("each tick's job is named after the schedule and the time; leave the id out")
        if job.stop_if_unwatched:
            raise ValueError("no client follows a tick's job; leave stop_if_unwatched out")
        return job
