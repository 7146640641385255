from tests.support.backups import run_on
from tests.support.gateway import log_of
from tests.support.history import CONFIG, assert_goes_on, history_of, make_history
from tests.support.storage import fresh_storage
from tests.support.waiting import until


def test_a_gateway_moves_to_postgresql_and_s3_while_a_job_runs(start_gateway, start_replica, stand_in):
    gateway = start_gateway(CONFIG, storage="local", prepare=stand_in.prepare)
    tokens = make_history(gateway)
    running = gateway.client().submit("echo before; hold; echo after")
    until(lambda: log_of(running))
    history = history_of(gateway)

    with fresh_storage("production") as (gateway.server, gateway.env):
        gateway.write_config(CONFIG)
        assert "another server is using" in run_on(gateway, "restore", gateway.data_dir).output
        gateway.kill()
        assert run_on(gateway, "restore", gateway.data_dir).exit_code == 0
        replica = start_replica(gateway)

        assert history_of(replica) == history
        stand_in.release()
        moved = replica.client().job(running.id)
        assert (moved.wait().state, moved.info().attempts, log_of(moved)) == ("succeeded", 1, "before\nafter\n")
        assert_goes_on(replica, *tokens)
