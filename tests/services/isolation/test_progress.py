"""/readyz and a metric tell when the controllers have stopped making progress."""

import asyncio
import re
from functools import partial
from unittest import mock

from raygate.controllers.admission.admission import Admitter
from raygate.domain.errors import Unavailable
from raygate.services import loop_health
from tests.support.waiting import until


def _with_faults(fault):
    mock.patch.object(loop_health, "STALLED_SECONDS", 2).start()
    step = Admitter.step

    async def faulty(self):
        while fault.read_text() == "hang":  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if fault.read_text() == "fail":
            raise Unavailable("the disk is full")
        await step(self)

    Admitter.step = faulty


def test_a_controller_that_hangs_is_not_ready_and_one_that_fails_only_lags(start_gateway, tmp_path):
    (fault := tmp_path / "fault").write_text("")
    http = start_gateway(prepare=partial(_with_faults, fault)).http()

    def lags():
        found = re.findall(r'raygate_controller_lag_seconds\{controller="(.*)"\} (.*)', http.get("/metrics").text)
        return {name: float(seconds) for name, seconds in found}

    vital = {"admission", "groups", "leases", "schedules", "threads"}
    until(lambda: lags().keys() >= vital | {"clean-up", "estimates", "unwatched", "checking the back ends"})
    fault.write_text("hang")
    until(lambda: "stopped making progress: admission" in http.get("/readyz").text)
    assert (http.get("/readyz").status_code, http.get("/healthz").status_code) == (503, 200)
    assert lags()["admission"] > 2

    fault.write_text("fail")
    until(lambda: http.get("/readyz").is_success)
    assert lags()["admission"] > 2
    fault.write_text("")
    until(lambda: lags()["admission"] == 0)
