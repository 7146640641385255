"""Jobs and attempts as they are recorded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from raygate.domain.jobs.specs import SHOWN_TO_GUESTS, JobSpec
from raygate.domain.quantities import Resources
from raygate.domain.states import Cause, JobState

UNTIL_BUILT = 10**11
"""The `not_before` of a job that waits for its environment."""


class Purpose(StrEnum):
    """Why the gateway submitted a job that is not there to run a user's command. No request can set it."""

    HOSTING = "hosting"
    """The job keeps up the cluster of a project's apps. Any member can deploy code there, and it may idle."""


@dataclass(frozen=True, kw_only=True)
class Job:
    seq: int
    """Unique across projects, in order of arrival, and never used twice."""
    project: str
    id: str
    user: str
    owner: str
    """The project whose code and secrets it runs: its own, unless it runs a shared program."""
    program: str | None
    """As PROJECT/NAME@VERSION."""
    command: str
    """As shown and searched. For another project's program, that is its name."""
    submitted: dict[str, Any]
    """The spec as JSON, with the values of env_vars hidden."""
    sealed: str | None
    """Those values, encrypted."""
    packages: dict[str, str]
    """The package key that each package name stood for at submit."""
    traceparent: str | None
    request_key: str | None
    queue: str
    priority: int
    lane: str
    """Equal for jobs that the scheduler could not tell apart."""
    state: JobState
    version: int
    reason: str
    cause: Cause | None
    exit_code: int | None
    attempts: int
    retries_used: int
    not_before: float
    cluster: str | None
    driver_id: str | None
    """The id that Ray gave the latest attempt's driver."""
    driver: dict[str, Any] | None
    """What Ray's own record says of that driver."""
    progress: dict[str, Any] | None
    """What the latest attempt's code last reported."""
    created_at: float
    changed_at: float
    started_at: float | None
    ended_at: float | None
    kind: str | None = None
    """Of a group: "array" or "pipeline"."""
    tally: dict[str, Any] | None = None
    """Of a group: how far its members have come."""
    parent: int | None = None
    """Of a member: the number of its group."""
    root: int | None = None
    """Of a member: the number of its outermost group, which is the pipeline if its array is a step."""
    step: str | None = None
    array_index: int | None = None
    array_size: int | None = None
    held: bool | None = None
    """It is in no queue yet, since its dependencies or its group have not released it. It stays so if skipped."""
    held_by: str | None = None
    """The user who holds it back, whatever its dependencies allow."""
    rerun_of: str | None = None
    author: str | None = None
    """Of a program's run or a rerun: the user whose code it runs."""
    purpose: Purpose | None = None
    """None for a job that runs a user's command."""

    @property
    def group_id(self) -> str | None:
        return None if self.parent is None else self.id.removesuffix(f"_{self.step or self.array_index}")

    @property
    def array_variables(self) -> dict[str, str]:
        if self.array_index is None:
            return {}
        return {"RAYGATE_ARRAY_INDEX": str(self.array_index), "RAYGATE_ARRAY_SIZE": str(self.array_size)}

    @cached_property
    def spec(self) -> JobSpec:
        return JobSpec.model_validate(self.submitted)

    @property
    def is_guest(self) -> bool:
        """It runs another project's program, of whose code and environment nothing may be shown."""
        return self.owner != self.project

    @property
    def shown(self) -> dict[str, Any]:
        """`submitted`, as far as the job's own project may see it."""
        if not self.is_guest:
            return self.submitted
        return {"command": self.command} | {
            key: self.submitted[key] for key in SHOWN_TO_GUESTS if key in self.submitted
        }

    @cached_property
    def shown_spec(self) -> JobSpec:
        return JobSpec.model_validate(self.shown) if self.is_guest else self.spec


@dataclass(frozen=True, kw_only=True)
class JobFilter:
    project: str | None
    states: Sequence[JobState] = ()
    queue: str | None = None
    user: str | None = None
    search: str | None = None
    """Part of the id or the command."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    id: int
    job: int
    number: int
    cluster: str
    submission_id: str
    """Its id on the cluster, stored before the submit so that a repeat finds the first."""
    queue: str
    project: str
    user: str
    priority: int
    flavor: str
    charge: Resources
    sealed: str | None
    """While it runs: the variables that Raygate gave it, encrypted."""
    ending: Cause | None
    """Set once it is told to end."""
    reason: str
    cause: Cause | None
    exit_code: int | None
    admitted_at: float
    dispatched_at: float | None
    """Stored before the submit. While it is unset, the command cannot have run."""
    accepted_at: float | None
    started_at: float | None
    ended_at: float | None
    may_be_running: bool | None
    """It was given up for lost on a cluster that Raygate cannot end, and has not been seen to end there."""
    signals: int | None
    """How often Ray has been told to stop it, the last time at `signalled_at`."""
    signalled_at: float | None
    verdict: dict[str, Any] | None
    """While its log is being collected: how Ray says that it ended."""
    time_limit: float | None = None
    """Its job's, kept here for the scheduler."""
    backfilled: bool | None = None
    check_for: float | None = None
    """A past moment, if somebody needs to know whether it had ended on Ray by then."""
    checked_for: float | None = None
    """That moment, once a later look has found that it had not."""
    backfill_deadline: float | None = None
    """When the job that it passed needs the quota."""

    @property
    def outcome_on_ray(self) -> "Outcome | None":
        if self.verdict is None:
            return None
        stored = Outcome(**self.verdict)
        return replace(stored, cause=stored.cause and Cause(stored.cause))


@dataclass(frozen=True)
class Outcome:
    cause: Cause | None
    """None for success."""
    reason: str
    exit_code: int | None = None
    harmless: bool = False
    """The command never ran and the job is not to blame, so it goes back to its queue."""
    log_problem: str | None = None
    """Why the end of its log may be missing."""
    may_be_running: bool = False
    is_own: bool = False
    """The command came to this end by itself, and not by a signal or at its gate."""
