"""Listing, inspecting and ending jobs that wait."""

import re
import signal

from tests.support.terminal import read_until
from tests.support.waiting import until


def test_ls_filters(cli, new_user):
    colleague = new_user(project=cli.project, user="colleague")
    cli("run -d --id a -- python train.py")
    cli("run -d --id b --queue batch -- python report.py")
    colleague("run -d --id c -- python train.py")
    cli("stop a")
    assert cli.column("ls", "ID") == ["c", "b", "a"]
    assert cli.column("ls --state QUEUED", "ID") == ["c", "b"]
    assert cli.column("ls --state stopped --state failed", "ID") == ["a"]
    assert cli.column("ls --queue batch", "ID") == ["b"]
    assert cli.column("ls --user colleague", "ID") == ["c"]
    assert cli.column("ls --search train --state queued", "ID") == ["c"]
    assert cli("ls --search nothing").stderr == "raygate: no jobs\n"


def test_ls_shows_the_newest_and_pages_through_all(cli):
    ids = [cli.client.submit("true").id for _ in range(205)][::-1]
    assert cli.column("ls", "ID") == ids[:50]
    assert "--limit 0 lists all" in cli("ls").stderr
    assert [job["id"] for job in cli.json("ls -n 0")] == ids
    assert not cli("ls -n 205").stderr


def test_only_an_operator_sees_other_projects(cli, new_user):
    operator = new_user("operator", "default")
    cli("run -d --id of-one-team true")
    assert cli.project in operator.column("ls -A --search of-one-team", "PROJECT")
    assert operator.json(f"status of-one-team --project {cli.project}")["project"] == cli.project
    assert "operator" in cli.error("ls -A")
    assert "of-one-team" in new_user().error("status of-one-team")


def test_status_says_why_a_job_waits(cli):
    cli("run -d --id waiting true")
    until(lambda: "held" in cli.json("status waiting")["reason"], patience=30)
    said = cli("status waiting --events").stdout
    assert re.search(r"State: +queued\nReason: +.*held", said)
    assert "submitted by" in said
    assert cli.json("status waiting --events")["events"][0]["state"] == "queued"


def test_a_users_text_cannot_act_on_the_terminal(cli):
    cli.client.submit("echo \x1b]0;title\x07\nsecond line", id="escapes", arguments={"a": "\x9b2J"})
    for line in ("ls", "status escapes"):
        said, _ = cli.on_a_screen(line)
        assert "\\x1b]0;title" in said and "\x1b]" not in said and "\x9b" not in said


def test_stop_rerun_and_rm(cli):
    cli("run -d --id first --queue batch --args '{\"n\": 1}' -- echo hello")
    assert "stop" in cli.error("rm first")
    assert cli("stop first").stderr == "raygate: job first stopped\n"
    assert "job first stopped" in cli.error("wait first", 120)
    assert "job first stopped" in cli.error("result first", 120)
    assert cli("rerun first --id second --detach").stdout == "second\n"
    again = cli.json("status second")
    assert [again[key] for key in ("state", "queue", "command", "arguments")] == [
        "queued",
        "batch",
        "echo hello",
        {"n": 1},
    ]
    assert "missing" in cli.error("stop missing second")
    assert "missing" in cli.error("rm first missing second")
    assert cli.json("ls") == []


def test_a_wait_that_runs_out_leaves_the_job(cli):
    cli("run -d --id slow true")
    assert "still queued" in cli.error("wait slow --timeout 0.1s", 119)
    assert "is not a duration" in cli.error("wait slow --timeout soon", 125)
    assert "other" in cli.error("wait other", 125)


def test_ctrl_c_says_that_the_job_goes_on(cli):
    with cli.start("run --id patient true") as run:
        read_until(run.stderr, "queued")
        run.send_signal(signal.SIGINT)
        said = run.stderr.read()
        assert run.wait() == 130
    assert "job patient goes on" in said and "raygate stop patient" in said and "Traceback" not in said
    assert cli.json("status patient")["state"] == "queued"


def test_completion_in_bash(cli):
    for job_id in ("train-1", "train-2", "train-$(id)", "report"):
        cli.client.submit("true", id=job_id)
    cli("program push trainer --no-working-dir -- true")
    cli("file put - data/train.csv", stdin="")
    script = """
        eval "$(raygate completion bash)" 2>/dev/null
        offer() {
            COMP_WORDS=(raygate "$@") COMP_CWORD=$# COMPREPLY=()
            _raygate_completion raygate
            echo ${COMPREPLY[*]}
        }
        offer stat; offer run --dry; offer logs tr; offer program run tr; offer file get da
        RAYGATE_TOKEN=wrong offer logs tr
    """
    done = cli.shell(script)
    assert done.stdout.splitlines() == ["status", "--dry-run", "train-2 train-1", "trainer", "data/train.csv", ""]
    assert not done.stderr
