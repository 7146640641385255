"""Every change that a job can undergo. The store refuses any other, and the manual's diagram is made from this."""

from enum import StrEnum
from typing import NamedTuple

from raygate.domain.errors import Conflict
from raygate.domain.states import JobState


class Transition(StrEnum):
    """Its value is also the type of the event that tells of it."""

    SUBMITTED = "submitted"
    ADMITTED = "admitted"
    DISPATCHED = "dispatched"
    STARTED = "started"
    UPDATED = "updated"
    INTERRUPTED = "interrupted"
    REQUEUED = "requeued"
    RETRIED = "retried"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"


class Rule(NamedTuple):
    sources: tuple[JobState, ...]
    target: JobState | None
    """None if the state stays as it is."""
    meaning: str


_ACTIVE = (JobState.STARTING, JobState.RUNNING, JobState.STOPPING)
_UNENDED = (JobState.QUEUED, *_ACTIVE)

TRANSITIONS = {
    Transition.SUBMITTED: Rule((), JobState.QUEUED, "It was accepted and stored."),
    Transition.ADMITTED: Rule((JobState.QUEUED,), JobState.STARTING, "An attempt began, and holds quota."),
    Transition.DISPATCHED: Rule((JobState.STARTING,), None, "Ray is about to be sent the command."),
    Transition.STARTED: Rule((JobState.STARTING,), JobState.RUNNING, "The command began."),
    Transition.UPDATED: Rule(_UNENDED, None, "Its reason, its progress or its attempt's record changed."),
    Transition.INTERRUPTED: Rule(_ACTIVE, JobState.STOPPING, "A user, a time limit or a preemption told it to end."),
    Transition.REQUEUED: Rule(_ACTIVE, JobState.QUEUED, "Its attempt ended through no fault of its own."),
    Transition.RETRIED: Rule(_ACTIVE, JobState.QUEUED, "Its attempt failed, and it spends a retry."),
    Transition.SUCCEEDED: Rule(_ACTIVE[1:], JobState.SUCCEEDED, "The command exited with 0."),
    Transition.FAILED: Rule(_UNENDED, JobState.FAILED, "It failed, and has no retry for that cause."),
    Transition.STOPPED: Rule(_UNENDED, JobState.STOPPED, "It was stopped, and nothing of it runs any more."),
}
WITHOUT_ATTEMPT = (Transition.STARTED, Transition.INTERRUPTED, Transition.SUCCEEDED)
"""These also lead out of `queued` for a group, which has no attempt, and for a step that is kept from a rerun."""


def state_after(state: JobState, transition: Transition, *, attemptless: bool = False) -> JobState:
    """Raises Conflict if the table lacks this change."""
    rule = TRANSITIONS[transition]
    if state not in rule.sources and not (attemptless and state is JobState.QUEUED and transition in WITHOUT_ATTEMPT):
        raise Conflict(f"a job that is {state} cannot be {transition}")
    return rule.target or state
