"""Positions, expected starts and backfill, as users see them."""

import contextlib
import time
from datetime import timedelta

import pytest

from raygate.store.jobs import attempts, jobs
from tests.support.gateway import reaches
from tests.support.stand_in import roomy
from tests.support.storage import database_of
from tests.support.waiting import until


def test_positions_are_the_order_in_which_jobs_start(start_gateway, stand_in):
    gateway = start_gateway(roomy(cpu=1), prepare=stand_in.prepare)
    users = {name: gateway.client(gateway.token_for(name)) for name in "abc"}
    reaches(users["a"].submit("hold", id="first"), "running")
    jobs = [users[name].submit("true") for name in "aaaabcb"]
    urgent = gateway.client().submit("true", priority=1)
    positions = {job.id: job.info().position for job in [*jobs, urgent]}
    assert positions == {info.id: info.position for info in users["a"].jobs(state="queued")}
    stand_in.release()
    started = sorted([*jobs, urgent], key=lambda job: job.wait().started_at)
    assert [positions[job.id] for job in started] == list(range(1, 9))
    assert started[1:4] == [jobs[4], jobs[5], jobs[0]]


def test_a_job_says_when_it_starts_and_a_short_one_is_backfilled(start_gateway, stand_in):
    config = roomy({"queues": {"default": {"quota": {"default": {"cpu": 2}}, "starvation_timeout": 0}}})
    client = start_gateway(config, prepare=stand_in.prepare).client()
    running = client.submit("hold", timeout="2h")
    reaches(running, "running")
    large, behind = client.submit("sleep 1", cpus=2), client.submit("sleep 2", timeout="3h")
    expected = until(lambda: large.info().expected_start, large.info)
    assert abs(expected - running.info().started_at - timedelta(hours=2)) < timedelta(minutes=1)
    assert large.info().expected_start_basis == "time_limits"
    assert (behind.info().state, behind.info().expected_start) == ("queued", None)

    short = client.submit("true", timeout="10m")
    reaches(short, "succeeded")
    assert any("by backfill" in event.message for event in short.events())
    assert large.info().state == "queued"


@pytest.mark.parametrize("held_up_by", ["its cluster", "its setup"])
def test_a_backfilled_job_that_does_not_start_in_time_goes_back_to_its_queue(start_gateway, stand_in, held_up_by):
    config = roomy({"queues": {"default": {"quota": {"default": {"cpu": 2}}, "starvation_timeout": 0}}})
    gateway = start_gateway(config, prepare=stand_in.prepare)
    client = gateway.client()
    running = client.submit("hold", timeout="2h")
    reaches(running, "running")
    large = client.submit("true", cpus=2, priority=1)
    until(lambda: large.info().expected_start, large.info)
    stand_in.tune(start_seconds=3600 if held_up_by == "its cluster" else 0)
    late = gateway.client(gateway.token_for("bo")).submit("setup 3600", timeout="10m")
    until(lambda: any(each.dispatched_at or held_up_by == "its cluster" for each in late.attempts()), late.info)
    gateway.hold_queues()
    gateway.kill()

    with contextlib.closing(database_of(gateway)) as db, db.maintenance() as tx:
        in_the_way, passing = (attempts.live_of_job(tx, jobs.by_id(tx, "default", j.id).seq) for j in (running, late))
        assert passing.backfill_deadline == in_the_way.started_at + 7200
        attempts.change(tx, passing, backfill_deadline=time.time() + 600)  # As if the gateway had been down so long.
    gateway.start()

    info = reaches(late, "queued")
    assert "by backfill, and did not start in time" in info.reason
    assert (info.retries_used, [each.cause for each in late.attempts()]) == (0, ["preempted"])
    assert stand_in.ledger("start", late.id) == []


def test_past_runs_are_a_basis(start_gateway, stand_in):
    client = start_gateway(roomy(cpu=1), prepare=stand_in.prepare).client()
    client.submit("true").wait()
    reaches(client.submit("hold", timeout="1h"), "running")
    _, second = client.submit("true"), client.submit("sleep 1")
    assert until(lambda: second.info().expected_start_basis, second.info) == "past_runs"
