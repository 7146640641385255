"""How much the jobs of one cluster ask of it, on a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import pytest

from raygate.controllers import board
from raygate.rayclient.client import RayJob
from tests.backends.configs import cluster_spec, configure

JOBS = [f"job-{number}" for number in range(10)]


@pytest.mark.parametrize(("listing_takes", "listings"), [(0.01, 40), (1, 10), (20, 2)])
def test_jobs_share_listings_and_a_slow_cluster_is_asked_for_fewer(monkeypatch, listing_takes, listings):
    now, asked = 1000.0, 0

    async def jobs(seconds=10):
        nonlocal now, asked
        now, asked = now + listing_takes, asked + 1
        return {name: RayJob({"status": "RUNNING"}) for name in JOBS}

    async def poll_for_a_minute():
        nonlocal now
        shared = board.JobBoard(SimpleNamespace(jobs=jobs), cluster_spec(configure()))
        await shared.list_all()
        end = now + 60
        while now < end:
            seen = await asyncio.gather(*(shared.look(name, len(JOBS), in_step=True) for name in JOBS))
            assert {job.status for job in seen} == {"RUNNING"}
            now += shared.pause(age=3600, jobs=len(JOBS)).seconds + 1e-6

    monkeypatch.setattr(board, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(board, "random", SimpleNamespace(uniform=lambda *_: 0.5))
    asyncio.run(poll_for_a_minute())
    assert asked - 1 == pytest.approx(listings, abs=1)
