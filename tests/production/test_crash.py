"""The crash test on PostgreSQL with replicas, and on real Ray. tests/crash/test_crash.py has the options."""

import pytest

from tests.crash.harness import LONG, SEED, crash_run
from tests.crash.sites import OnRay, OnStandIn


@pytest.mark.timeout(600 + 2 * LONG)
def test_killed_and_paused_leaders_lose_nothing_and_repeat_nothing(stand_in, tmp_path):
    size = {"jobs": LONG, "strikes": LONG // 30} if LONG else {"jobs": 240, "strikes": 16}
    report = crash_run(OnStandIn(stand_in), tmp_path, seed=SEED, replicas=2, **size)
    print(report)
    assert not report.objections


@pytest.mark.ray
def test_kills_lose_nothing_and_repeat_nothing_on_real_ray(tmp_path):
    report = crash_run(OnRay(tmp_path), tmp_path, seed=SEED, jobs=16, strikes=8, only="after")
    print(report)
    assert not report.objections
