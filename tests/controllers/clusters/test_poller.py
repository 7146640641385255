"""How much the jobs of one cluster ask of it, on a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import pytest

from raygate.controllers.clusters import poller
from raygate.controllers.runtime.pacing import ReplicaPaces
from raygate.rayclient.client import RayJob

JOBS = [f"job-{number}" for number in range(10)]


def listings_in_a_minute(monkeypatch, listing_takes):
    now, asked = 1000.0, 0

    async def jobs(seconds=10):
        nonlocal now, asked
        now, asked = now + listing_takes, asked + 1
        return {name: RayJob({"status": "RUNNING"}) for name in JOBS}

    async def poll_for_a_minute():
        nonlocal now
        shared = poller.JobPoller(SimpleNamespace(jobs=jobs), ReplicaPaces())
        await shared.list_all()
        end = now + 60
        while now < end:
            seen = await asyncio.gather(*(shared.look(name, len(JOBS), in_step=True) for name in JOBS))
            assert {job.status for job in seen} == {"RUNNING"}
            now += shared.pause(age=3600, jobs=len(JOBS), started=True).seconds + 1e-6

    monkeypatch.setattr(poller, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(poller, "random", SimpleNamespace(uniform=lambda *_: 0.5))
    asyncio.run(poll_for_a_minute())
    return asked


@pytest.mark.parametrize("listing_takes", [0.01, 1, 5])
def test_jobs_share_listings_which_never_take_most_of_a_clusters_time(monkeypatch, listing_takes):
    listings = listings_in_a_minute(monkeypatch, listing_takes)
    assert 2 < listings < 60, "fewer than one a second, for ten jobs that each want to know every two"
    assert listings * listing_takes < 35
