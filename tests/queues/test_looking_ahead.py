"""Positions, expected starts and backfill, as users see them."""

from datetime import timedelta

from tests.support.gateway import reaches
from tests.support.stand_in import roomy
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


def test_past_runs_are_a_basis(start_gateway, stand_in):
    client = start_gateway(roomy(cpu=1), prepare=stand_in.prepare).client()
    client.submit("true").wait()
    reaches(client.submit("hold", timeout="1h"), "running")
    _, second = client.submit("true"), client.submit("sleep 1")
    assert until(lambda: second.info().expected_start_basis, second.info) == "past_runs"
