"""`run --stop-on-exit`, and `stop_if_unwatched` beneath it."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

from raygate.sdk.errors import Invalid
from tests.support.gateway import reaches
from tests.support.stand_in import StandIn, roomy
from tests.support.terminal import Terminal, read_until
from tests.support.waiting import PATIENCE, until
from tests.support.watching import outlast

GONE = "its client has gone: ada did not ask for it for "


@pytest.fixture(scope="module")
def stand_in():
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def gateway(start_for_module, stand_in):
    return start_for_module(roomy(), prepare=stand_in.prepare)


@pytest.fixture
def ada(gateway, tmp_path):
    """Her terminal. The tests look at her jobs as the operator, which does not count as watching."""
    token = gateway.token_for("ada")
    terminal = Terminal(tmp_path, gateway, token)
    terminal.token, terminal.client = token, gateway.client(token)
    return terminal


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_stops_the_job(ada, gateway, number):
    with ada.start(f"run --stop-on-exit --id {number.name} hold") as run:
        read_until(run.stderr, "running")
        run.send_signal(number)
        assert run.wait(PATIENCE) == 128 + number
        assert run.stderr.read() == f"raygate: told job {number.name} to stop\n"
    info = gateway.client().job(number.name).wait(PATIENCE)
    assert (info.state, info.reason, info.spec["stop_if_unwatched"]) == ("stopped", "stopped by ada", 60)


@pytest.mark.slow
def test_a_closed_output_stops_the_job(ada, gateway):
    with ada.start("run --stop-on-exit --id piped 'lines 100000 100'") as run:
        run.stdout.readline()
        run.stdout.close()
        assert run.wait(PATIENCE) == 141
        assert "goes on" not in run.stderr.read()
    assert gateway.client().job("piped").wait(PATIENCE).reason == "stopped by ada"


@pytest.mark.slow
def test_a_job_that_ends_first_gives_its_own_code_and_keeps_its_cluster(ada, gateway):
    assert "to stop" not in ada("run --stop-on-exit --keep-on-failure 1h --id own 'exit 7'", code=7).stderr
    assert [entry.action for entry in gateway.client().audit() if entry.target == "own"] == ["job.submit"]


@pytest.mark.slow
def test_a_killed_client_takes_its_job_its_array_or_its_pipeline_with_it(ada, gateway, stand_in):
    ada.write("steps.yaml", "steps: {first: {command: hold}, second: {command: 'true', after: [first]}}")
    work = {"one": "hold", "many": "--array 0-2%2 hold", "steps": "-f steps.yaml", "waits": "--after-any blocker true"}
    blocker = gateway.client().submit("hold", id="blocker")
    with contextlib.ExitStack() as clients:
        for name, words in work.items():
            run = clients.enter_context(ada.start(f"run --stop-on-exit --stop-if-unwatched 2s --id {name} {words}"))
            read_until(run.stderr, "submitted")
        running = {"one", "many_0", "many_1", "steps_first"}
        until(lambda: running <= stand_in.running().keys())
    for name in work:
        info = gateway.client().job(name).wait(PATIENCE)
        assert (info.state, info.reason[: len(GONE) + 2]) == ("stopped", f"{GONE}2s")
    assert not running & stand_in.running().keys()
    assert not stand_in.ledger("start", "steps_second") + stand_in.ledger("start", "many_2")
    blocker.stop()


@pytest.mark.slow
def test_every_way_of_following_a_job_counts_as_watching(ada, gateway, stand_in):
    def submit(name, **options):
        return ada.client.submit("hold", id=name, stop_if_unwatched="2s", **options)

    def submit_as_ray(name):
        body = {"entrypoint": "hold", "submission_id": name, "metadata": {"raygate.stop_if_unwatched": "2s"}}
        http.post("/api/jobs/", json=body).raise_for_status()
        return f"/api/jobs/{name}"

    def poll(path):
        return until(lambda: http.get(path).json()["end_time"])

    http, names = gateway.http(ada.token), ["blocked", "waited", "mapped", "polled", "tailed"]
    # Nobody reads this one's output, so its client is soon stuck in a write.
    blocked = "run --stop-on-exit --stop-if-unwatched 2s --id blocked 'bytes 1000000; hold'"
    with ada.start(blocked) as run, ThreadPoolExecutor() as threads:
        read_until(run.stderr, "running")
        threads.submit(submit("waited").wait, PATIENCE)
        threads.submit(list, submit("mapped", array="0").as_completed(PATIENCE))
        threads.submit(poll, submit_as_ray("polled"))
        tail = f"{gateway.url.replace('http', 'ws')}{submit_as_ray('tailed')}/logs/tail"
        with connect(tail, additional_headers={"Authorization": f"Bearer {ada.token}"}, proxy=None):
            outlast(gateway, "2s")
            stand_in.release(*names, "mapped_0")
            assert {gateway.client().job(name).wait(PATIENCE).state for name in names} == {"succeeded"}
        assert len(run.communicate(timeout=PATIENCE)[0]) == 1000000


@pytest.mark.slow
def test_a_connection_that_stays_open_does_not_count_once_its_client_is_silent(ada, gateway):
    with ada.start("run --stop-on-exit --stop-if-unwatched 2s --id frozen hold") as run:
        read_until(run.stderr, "running")
        run.send_signal(signal.SIGSTOP)
        assert gateway.client().job("frozen").wait(PATIENCE).reason == f"{GONE}2s"
        run.send_signal(signal.SIGCONT)
        assert run.wait(PATIENCE) == 120


@pytest.mark.slowest
def test_time_in_which_the_gateway_is_stalled_or_down_does_not_count(start_held, gateway, tmp_path):
    ours = start_held()
    user = Terminal(tmp_path, ours, ours.token_for("ada"))
    with user.start("run --stop-on-exit --stop-if-unwatched 3s --id spared hold", stdout=subprocess.DEVNULL) as run:
        read_until(run.stderr, "queued")
        os.kill(ours.process.pid, signal.SIGSTOP)
        outlast(gateway, "3s")
        os.kill(ours.process.pid, signal.SIGCONT)
        outlast(ours, "1s")
        ours.kill()
        outlast(gateway, "3s")
        outlast(ours.start(), "3s")
        assert ours.client().job("spared").info().state == "queued"

        ours.kill()
        run.terminate()
        assert run.wait(PATIENCE) == 143
        assert "could not tell job spared to stop; the gateway stops it after 3s unwatched" in run.stderr.read()
    assert ours.start().client().job("spared").wait(PATIENCE).reason == f"{GONE}3s"


@pytest.mark.slow
def test_it_is_not_handed_on_to_work_that_nobody_watches(ada, gateway):
    first = ada.client.submit("hold", stop_if_unwatched="1s")
    again = first.rerun()
    ada(f"program push handed --from-job {first.id}")
    called = ada.client.run_program("handed")
    watched = [first, first.rerun(stop_if_unwatched=1), ada.client.run_program("handed", stop_if_unwatched=1)]
    for job in watched:
        assert gateway.client().job(job.id).wait(PATIENCE).reason == f"{GONE}1s"
    for job in (again, called):
        assert not reaches(job, "running").spec.get("stop_if_unwatched")
        job.stop()


@pytest.mark.slow
def test_what_cannot_be_watched_is_refused(ada):
    assert "--stop-if-unwatched" in ada.error("run --stop-on-exit --detach true", 125)
    assert "stop_if_unwatched" in ada.error("run --stop-on-exit --stop-if-unwatched 0 true", 125)
    assert "leave stop_if_unwatched out" in ada.error("schedule set s --cron @daily --stop-if-unwatched 1m true")
    ada.write("job.yaml", "{command: 'true', stop_if_unwatched: 1m}")
    assert "with each run" in ada.error("program push refused -f job.yaml")
    with pytest.raises(Invalid, match="only the pipeline may have"):
        ada.client.submit(steps={"only": {"command": "true", "stop_if_unwatched": 60}})
