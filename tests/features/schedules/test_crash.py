"""Schedules that tick each second, while their gateways are killed and paused around each write of a tick."""

import contextlib
import itertools
import os
import signal
from collections import Counter
from functools import partial

import pytest

from tests.features.schedules.clock import EACH_SECOND
from tests.support.gateway import GatewayProcess
from tests.support.stand_in import roomy
from tests.support.storage import DEFAULT, fresh_storage, replica_of
from tests.support.waiting import PATIENCE, until
from tests.system.crash import crash_points

pytestmark = pytest.mark.slow

POINTS = [f"{when} write {step}" for step in ("record_ticks", "submit_tick") for when in ("before", "after")]
SCHEDULES = {
    "quick": {"command": "true"},
    "queued": {"command": "sleep 1.2", "overlap": "queue"},
    "pipeline": {
        "steps": {"many": {"command": "sleep 0.3", "array": "0-2"}, "last": {"command": "true", "after": "many"}},
        "overlap": "replace",
    },
    "replaced": {"command": "sleep 1.2", "overlap": "replace"},
}


def test_no_tick_is_lost_or_doubled(stand_in, tmp_path):
    """With PostgreSQL there are two replicas, and the one that fires the schedules is also paused past its lease."""
    with contextlib.ExitStack() as stack:
        server, env = stack.enter_context(fresh_storage())
        gateways = [GatewayProcess(tmp_path / "gateway", roomy(), server=server, env=env)]
        for number in range(2 if DEFAULT == "production" else 1):
            gateways += [replica_of(gateways[0])] if number else []
            gateways[-1].prepare = partial(crash_points.install, orders(gateways[-1]), number, stand_in.prepare)
            stack.callback(gateways[-1].close)
            gateways[-1].start()
        client = gateways[0].client(timeout=PATIENCE)
        firsts = {
            name: client.set_schedule(name, cron=EACH_SECOND, **options).next_times[0]
            for name, options in SCHEDULES.items()
        }

        for point in POINTS:
            last = client.schedule("quick").last_job
            strike(gateways, point, signal.SIGKILL)
            until(lambda: client.schedule("quick").last_job != last, "another job")  # noqa: B023
        if len(gateways) > 1:
            strike(gateways, "before write submit_tick", signal.SIGSTOP)

        for name in SCHEDULES:
            client.pause_schedule(name)
        until(lambda: all(info.state.ended for info in client.jobs()))
        for name, first in firsts.items():
            check(client, name, first)
        assert set(Counter(entry["job"] for entry in stand_in.ledger("start")).values()) == {1}
        assert not any("Traceback" in gateway.log for gateway in gateways)


def orders(gateway):
    return crash_points.Orders(gateway.folder)


def strike(gateways, point, number):
    for gateway in gateways:
        orders(gateway).lose_answers(True)
        orders(gateway).give(number, only=point)
    until(lambda: any(orders(gateway).struck() for gateway in gateways), point)
    for gateway in gateways:
        orders(gateway).lose_answers(False)
    for gateway in [gateway for gateway in gateways if not orders(gateway).withdraw()]:
        if number == signal.SIGKILL:
            gateway.process.join()
            gateway.start()
        else:
            other = next(each for each in gateways if each is not gateway).client()
            last = other.schedule("quick").last_job
            until(lambda: other.schedule("quick").last_job != last, "the other replica to take over")  # noqa: B023
            os.kill(gateway.process.pid, signal.SIGCONT)


def check(client, name, first):
    ticks = list(client.schedule_ticks(name))[::-1]
    assert [(tick.at - first).total_seconds() for tick in ticks] == list(range(len(ticks)))
    assert {tick.outcome for tick in ticks} <= {"submitted", "skipped"}
    jobs = [info for info in client.jobs() if info.spec["metadata"]["schedule"] == name][::-1]
    assert [info.id for info in jobs] == [tick.job for tick in ticks if tick.outcome == "submitted"] != []
    assert all(earlier.ended_at <= later.created_at for earlier, later in itertools.pairwise(jobs))
