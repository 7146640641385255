"""Decides whether a job's dependencies let it run."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from raygate.domain.states import JobState

_ENDINGS = {
    "after": ("succeed", {JobState.SUCCEEDED}),
    "after_any": ("end", {JobState.SUCCEEDED, JobState.FAILED, JobState.STOPPED}),
    "after_failure": ("fail", {JobState.FAILED, JobState.STOPPED}),
}


class Dependency(NamedTuple):
    name: str
    """The step's name or the job's id, as it was given. It is the key in `raygate_job.inputs()`."""
    condition: str
    id: str
    state: JobState
    seq: int


class Verdict(NamedTuple):
    action: Literal["release", "wait", "skip"]
    reason: str


def judge(dependencies: Sequence[Dependency]) -> Verdict:
    """Return whether a job with these dependencies may run, must wait or can never run, and why."""
    unmet = [each for each in dependencies if each.state not in _ENDINGS[each.condition][1]]
    if not unmet:
        return Verdict("release", "")
    if decisive := next((each for each in unmet if each.state.ended), None):
        how = "was stopped" if decisive.state is JobState.STOPPED else decisive.state
        only = "a failure" if decisive.condition == "after_failure" else "its success"
        return Verdict("skip", f"skipped: job {decisive.id} {how}, and this one runs only after {only}")
    others = f", and for {len(unmet) - 1} more" if len(unmet) > 1 else ""
    return Verdict("wait", f"waiting for job {unmet[0].id} to {_ENDINGS[unmet[0].condition][0]}{others}")
