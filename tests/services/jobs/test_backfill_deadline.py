"""When a backfilled attempt gives its quota back."""

import pytest

from raygate.domain.capacity.clusters import Cluster
from raygate.domain.jobs.decisions import decide
from raygate.domain.jobs.observation import Findings, Observation, RayReport
from raygate.domain.jobs.records import Attempt, Job
from raygate.domain.states import Cause, JobState
from tests.services.jobs.model import SPEC, SUCCESS, blank

LATEST_START = 1000 - 100 - 20 - 3


def ending_at(now, dispatched_at, found):
    """The start timeout's clock stands at 0, as after a restart or while Kueue holds the cluster."""
    spec = {"command": "true", "timeout": 100, "keep_on_failure": 20}
    job = blank(Job, state=JobState.STARTING, submitted=spec, reason="")
    attempt = blank(Attempt, number=1, reason="", dispatched_at=dispatched_at, backfill_deadline=1000)
    limits = {"waiting_since": now, "start_timeout": 900, "stop_grace": 3}
    seen = blank(Observation, cluster=blank(Cluster, spec=SPEC), ready=bool(dispatched_at), found=found, **limits)
    return decide(job, attempt, seen, now).attempt.get("ending")


@pytest.mark.parametrize(
    ("dispatched_at", "found"),
    [(None, Findings()), (1, Findings(looked=True)), (1, Findings(looked=True, report=RayReport(reason="pending")))],
)
def test_one_that_has_not_begun_is_preempted_once_it_could_not_end_in_time(dispatched_at, found):
    assert ending_at(LATEST_START, dispatched_at, found) is None
    assert ending_at(LATEST_START + 1, dispatched_at, found) is Cause.PREEMPTED


@pytest.mark.parametrize(
    "found",
    [
        Findings(),
        Findings(looked=True, report=RayReport(reason="", driver={"job_id": "01000000"})),
        Findings(looked=True, report=RayReport(reason="", verdict=SUCCESS)),
    ],
)
def test_one_that_may_have_begun_unseen_is_not_run_again(found):
    assert ending_at(LATEST_START + 1, 1, found) is None
