"""A client that talks to one replica keeps its job alive, whichever replica does the counting."""

from tests.support.stand_in import roomy
from tests.support.terminal import Terminal, read_until
from tests.support.waiting import PATIENCE, until
from tests.support.watching import outlast


def test_a_job_outlives_the_leader_and_not_its_client(start_gateway, start_replica, stand_in, tmp_path):
    leader = start_gateway(roomy(), storage="production", prepare=stand_in.prepare)
    outlast(leader, "1s")
    other = start_replica(leader)
    user, job = Terminal(tmp_path, other, other.token_for("ada")), other.client().job("tied")
    with user.start("run --stop-on-exit --stop-if-unwatched 2s --id tied hold") as run:
        read_until(run.stderr, "running")
        outlast(leader, "2s")
        leader.stop()
        until(lambda: "leading" in other.log)
        outlast(other, "2s")
        assert job.info().state == "running"
    assert job.wait(PATIENCE).reason == "its client has gone: ada did not ask for it for 2s"
