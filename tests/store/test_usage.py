from tests.support.gateway import reaches
from tests.support.history import CONFIG
from tests.support.usage import ended_attempts, ledger
from tests.support.waiting import until


def test_the_ledger_equals_the_ended_attempts_and_outlives_their_jobs(start_gateway, stand_in):
    gateway = start_gateway(CONFIG, prepare=stand_in.prepare)
    operator, ada = gateway.client(), gateway.client(gateway.token_for("ada"))
    operator.set_queue_mode("later", "held")
    operator.push_program("shared", "true")
    operator.share_program("shared", "guest")
    ada.submit("true", id="never-ran", queue="later").stop()
    reaches(ada.submit("hold", id="running"), "running")
    reaches(stopped := ada.submit("hold", id="stopped"), "running")
    stopped.stop()
    retried = ada.submit("flaky 1", id="retried", cpus=2, retries=1, retry_on=["exit"], metadata={"team": "vision"})
    called = gateway.client(project="guest").run_program("default/shared", id="called")
    for job in (stopped, retried, called):
        job.wait()

    recorded = ledger(gateway)

    assert recorded == ended_attempts(gateway)
    causes = {("stopped", 1): "stopped", ("retried", 1): "exit", ("retried", 2): None, ("called", 1): None}
    assert {key: entry["cause"] for key, entry in recorded.items()} == causes
    assert (recorded["retried", 2]["metadata"], recorded["called", 1]["project"]) == ({"team": "vision"}, "guest")

    retried.delete()
    gateway.reconfigure(CONFIG | {"retention": {"jobs": "1ms", "events": "1ms"}})
    until(lambda: [job.id for job in operator.jobs(all_projects=True)] == ["running"])
    assert ledger(gateway) == recorded
