"""Nothing acts on a job that the user did not name."""

import contextlib
import os
import pty

import pytest
from sqlalchemy import update

from raygate.sdk.errors import Invalid, NotFound
from raygate.store.db import tables
from tests.support.storage import database_of
from tests.support.waiting import PATIENCE, until

SHOWING = ["status {}", "logs {}", "top --once {}", "stack {}", "diff {}", "dashboard {}", "storage ls {}"]
SHOWING += ["ls --members {}", "file ls --job {}"]
USING = ["wait {}", "result {}", "code {} folder", "storage get {} file", "rerun -d {}", "rerun -d --resume {}"]
USING += [f"run -d --after{kind} {{}} true" for kind in ("", "-any", "-failure")]
CHANGING = ["stop {}", "stop -y {}", "rm {}", "rm -y {}", "update --hold {}", "exec {} true"]


def assert_not_found(lab, commands, typed):
    before = list(lab.client.jobs())
    for command in commands:
        code = 125 if command.split()[0] in ("wait", "result", "run", "rerun", "exec") else 1
        said = lab.cli.error(command.format(typed), code)
        assert f"Job {typed} does not exist" in said or f"unknown job '{typed}'" in said, command
    assert list(lab.client.jobs()) == before


def ended(lab, **options):
    job = lab.client.submit("true", queue="closed", **options)
    job.stop()
    return job


def test_the_start_of_an_id_that_a_person_chose_is_no_job(lab):
    ended(lab, id="train-10")
    assert_not_found(lab, SHOWING + USING + CHANGING, "train-1")
    ended(lab, id="train-11")
    assert_not_found(lab, ["rm {}"], "train-1")


def test_the_start_of_a_generated_id_is_enough_only_to_look_at_the_job(lab):
    job = ended(lab)
    assert lab.cli(f"logs {job.id[:7]}").stderr == f"raygate: {job.id[:7]} is job {job.id}\n"
    assert lab.cli.json(f"status {job.id[:7]}")["id"] == job.id
    assert_not_found(lab, USING + CHANGING, job.id[:7])
    assert f"if you mean job {job.id} " in lab.cli.error(f"rm {job.id[:7]}")
    ended(lab)
    assert "the start of several ids" in lab.cli.error("status job-")


def test_last_is_the_job_that_you_submitted_last_and_a_script_cannot_change_it(lab):
    ended(lab, id="older")
    lab.client.submit("true", id="mine").wait()
    lab.gateway.client(lab.gateway.token_for("bo", lab.project)).submit("true").wait()
    lab.client.set_schedule("often", "true", cron="* * * * * *")
    scheduled = until(lambda: lab.client.schedule("often").last_job)
    lab.client.delete_schedule("often")
    lab.cli("wait --state queued,starting,running")
    assert lab.client.job(scheduled).info().user == "ada"

    assert lab.cli.json("wait last")["id"] == "mine"
    assert_not_found(lab, CHANGING, "last")
    assert lab.cli("run -q --id last --after last echo exact").stderr == "raygate: last is job mine\n"
    ended(lab)
    assert lab.cli("logs last").stdout == "exact\n"


def test_a_terminal_asks_before_a_shorthand_is_acted_on(lab):
    job = ended(lab)
    for typed, answer, left in (("last", "", [job.id]), (job.id[:7], "y", [])):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, f"{answer}\n".encode())
        with lab.cli.start(f"rm {typed}", stdin=terminal, stderr=terminal) as removing:
            removing.wait(PATIENCE)
        os.close(keyboard)
        os.close(terminal)
        assert [info.id for info in lab.client.jobs()] == left


def test_a_driver_id_names_a_job_only_for_rays_clients_and_only_if_no_other_has_it(lab):
    def with_driver():
        job = lab.client.submit("true", queue="closed")
        with contextlib.closing(database_of(lab.gateway)) as db, db.maintenance() as tx:
            tx.execute(update(tables.jobs).filter_by(id=job.id).values(driver_id="10000000"))
        job.stop()
        return job

    first = with_driver()
    assert lab.http.get("/api/jobs/10000000").json()["submission_id"] == first.id
    assert_not_found(lab, ["status {}", "rm {}"], "10000000")
    with pytest.raises(NotFound):
        lab.client.job("10000000").delete()

    second = with_driver()
    for method, path in (("GET", ""), ("GET", "/logs"), ("POST", "/stop"), ("DELETE", "")):
        refusal = lab.http.request(method, f"/api/jobs/10000000{path}")
        assert (refusal.status_code, f"{second.id}, {first.id}" in refusal.text) == (400, True)
    second.delete()
    assert lab.http.delete("/api/jobs/10000000").json() == {"deleted": True}


def test_an_empty_variable_selects_no_job(lab):
    job = lab.client.submit("true", queue="closed")
    assert "give the id of the job to move" in lab.cli.error("update --queue closed --priority 5", 2)
    assert "not a valid name or id" in lab.cli.error("stop ''")
    for empty in ({"search": ""}, {"state": []}, {"metadata": {}}):
        with pytest.raises(Invalid, match="is empty"):
            list(lab.client.select(**empty))
    assert (job.info().state, job.info().priority) == ("queued", 0)
