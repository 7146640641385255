"""Which lines of a raylet's stderr count as a crash that a job may be blamed for."""

import asyncio
import time

import pytest

from raygate.controllers.attempts import diagnostics


class Ray:
    stderr = b"ValueError: an earlier job's\n"

    async def state(self, kind, state):
        return [{"node_id": "head"}]

    async def log_file(self, node, filename, lines):
        return self.stderr


@pytest.fixture(autouse=True)
def read_every_time(monkeypatch):
    monkeypatch.setattr(diagnostics, "_CRASH_INTERVAL", -1)


def test_all_that_an_unused_cluster_wrote_is_its_first_jobs():
    found = diagnostics.Diagnostics(Ray(), None, unused=True)
    assert asyncio.run(found.worker_crash(since=0)) == "ValueError: an earlier job's"


@pytest.mark.parametrize("unused", [True, False])
def test_a_later_job_is_blamed_only_for_what_was_written_in_its_time(unused):
    ray = Ray()
    found, since = diagnostics.Diagnostics(ray, None, unused), time.time()
    assert asyncio.run(found.worker_crash(since)) is None
    ray.stderr += b"KeyError: its own\n"
    assert asyncio.run(found.worker_crash(since)) == "KeyError: its own"
