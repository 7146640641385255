"""Save 2.tar.xz beside this file: the data folder of a server of format 2, with each feature that it stores.

Its key and tokens are made for it, and open nothing else. All that this imports must be the release's:

    git archive 473791f | tar -x -C FOLDER && cd FOLDER && PYTHONPATH=src:. python PATH/TO/make_2.py
"""

import json
import tarfile
import tempfile
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

from raygate.domain.states import Cause
from raygate.services.jobs import lifecycle
from raygate.store import jobs
from tests.support.backups import unstarted
from tests.support.gateway import log_of, reaches
from tests.support.history import CONFIG, history_of, make_history
from tests.support.receivers import ON_LOOPBACK, Receiver
from tests.support.rows import rows_of
from tests.support.stand_in import StandIn
from tests.support.storage import database_of
from tests.support.waiting import until

SETTINGS = CONFIG | {
    "flavors": {"default": {"backend": next(iter(CONFIG["backends"])), "price": {"cpu": 3600}}},
    "retention": {"events": "36500d"},
}


def run_groups(client):
    rows = [{"rate": 0.1}, {"rate": "Grüße"}]
    steps = {"a": {}, "b": {"command": "exit 3", "after": "a"}, "c": {"after": "b", "array": "0-2"}}
    assert client.map("echo member", rows, id="sweep").wait().state == "succeeded"
    assert client.submit("true", id="flow", steps=steps).wait().state == "failed"
    assert client.submit("true", id="skipped", after="flow").wait().state == "stopped"
    client.submit("true", id="next-flow", queue="later", steps={"a": {"array": "0-3%2"}, "b": {"after": "a"}})


def run_schedule(client):
    client.set_schedule("often", "printenv COLOUR; hold", cron="* * * * * *", overlap="replace", env={"COLOUR": "red"})
    until(lambda: sum(tick.outcome == "submitted" for tick in client.schedule_ticks("often")) >= 2)
    client.job(client.pause_schedule("often").last_job).stop()
    until(lambda: client.schedule("often").last_state.ended)


def notify(operator, receiver):
    operator.set_channel("ops", receiver.url)
    operator.submit("exit 1", id="told", notify="ops").wait()
    until(lambda: [each for each in operator.deliveries("ops") if each.state == "delivered"])


def have_jobs_stopped(gateway, operator):
    gone = gateway.client(gateway.token_for("gone")).submit("hold", id="client-gone", stop_if_unwatched=1)
    operator.job(gone.id).wait()

    reaches(gateway.client(gateway.token_for("former")).submit("hold", id="offboarded"), "running")
    operator.offboard_user("former")
    operator.job("offboarded").wait()

    # The stand-in has no GPUs, so this does what the controller would.
    reaches(operator.submit("hold", id="idle"), "running")
    with closing(database_of(gateway)) as db, db.maintenance() as tx:
        reason = "its GPUs were idle for 30m, the limit of queue default"
        lifecycle.interrupt(tx, jobs.by_id(tx, "default", "idle").seq, Cause.STOPPED, reason)
    operator.job("idle").wait()


def leave_a_group_stopping(gateway):
    """In another project, so that the first one's usage is final."""
    client = gateway.client(gateway.token_for("gone", "guest"))
    array = client.submit("linger 3600; echo lingering; hold", id="stopping", array="0-2%1", stop_if_unwatched=3)
    until(lambda: array.info().members.running and log_of(client.job("stopping_0")))
    reaches(gateway.client(project="guest").job("stopping_0"), "stopping")


def answers_of(gateway):
    """What the API says of groups, schedules, channels and usage, by path."""
    days = f"since={date.today() - timedelta(1)}&until={date.today() + timedelta(1)}"
    paths = ["schedules", "schedules/often", "schedules/often/ticks", "channels", "channels/ops/deliveries"]
    paths += [f"jobs/{name}/members?values=true" for name in ("sweep", "flow", "flow_c", "next-flow")]
    paths += [f"usage?by={by}&{days}" for by in ("user", "purpose")]
    return {path: gateway.http().get(f"/v1/{path}").raise_for_status().json() for path in paths}


def save(folder, stand_in, receiver):
    with unstarted(folder, SETTINGS | ON_LOOPBACK, "local", prepare=stand_in.prepare) as gateway:
        tokens = make_history(gateway.start())
        operator, member = gateway.client(), gateway.client(tokens[0])
        run_groups(member)
        run_schedule(member)
        notify(operator, receiver)
        have_jobs_stopped(gateway, operator)
        until(lambda: all(row["cost"] is not None for row in rows_of(gateway, "usage")), "the ledger to be summed")
        leave_a_group_stopping(gateway)
        seen = {"tokens": tokens, "config": SETTINGS, "history": history_of(gateway), "answers": answers_of(gateway)}
        (folder / "seen.json").write_text(json.dumps(seen))
        gateway.stop()
    (gateway.data_dir / "server.json").unlink()
    with tarfile.open(Path(__file__).with_name("2.tar.xz"), "x:xz") as archive:
        for name in ("data", "seen.json"):
            archive.add(folder / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, StandIn() as stand_in, closing(Receiver()) as receiver:
        save(Path(scratch), stand_in, receiver)
