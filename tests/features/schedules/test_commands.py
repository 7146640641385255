"""`raygate schedule`, and the pages."""

import re

import pytest

from tests.support.terminal import Terminal

CRON_JOB = """\
apiVersion: ray.io/v1
kind: RayCronJob
metadata: {name: report, namespace: ml}
spec:
  schedule: "*/5 * * * *"
  timeZone: Asia/Taipei
  suspend: true
  jobTemplate:
    entrypoint: python /app/report.py
    shutdownAfterJobFinishes: true
    backoffLimit: 2
"""


@pytest.fixture(scope="module")
def held(start_for_module):
    return start_for_module().hold_queues()


@pytest.fixture
def cli(held, tmp_path):
    yield Terminal(tmp_path, held)
    client = held.client()
    for schedule in client.schedules():
        client.delete_schedule(schedule.name)


def test_a_schedule_is_set_shown_paused_run_and_removed(cli):
    said = cli("schedule set nightly --cron '0 2 29 2 *' --timezone asia/tokyo --retries 2 -- python a.py --x").stderr
    assert "-02-29 02:00:00+09:00 (Asia/Tokyo)" in said
    assert len(re.findall(r"\w{3} \d{4}-02-29 02:00:00\+09:00\n", cli("schedule show nightly").stdout)) == 5
    shown = cli.json("schedule show nightly")
    assert (shown["command"], shown["overlap"], shown["spec"]["retries"]) == ("python a.py --x", "skip", 2)

    cli("schedule pause nightly")
    assert cli.column("schedule ls", "NEXT") == ["paused"]
    assert "is set, and paused" in cli("schedule set nightly --cron '0 2 29 2 *' -- true").stderr
    job = cli("schedule run nightly -d").stdout.strip()
    assert re.search(rf"submitted +{job} +queued +run by admin", cli("schedule show nightly").stdout)
    assert "its next tick is at" in cli("schedule resume nightly").stderr

    assert "did you mean 'nightly'?" in cli.error("schedule rm nighty")
    cli("schedule rm nightly")
    assert cli.json("schedule ls") == []
    assert cli.json(f"status {job}")["state"] == "queued"
    assert {"schedule.set", "schedule.run", "schedule.remove"} < {entry["action"] for entry in cli.json("audit")}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("n --cron '0 25 * * *'", "cron: the hour field '25' of '0 25 * * *' is not valid; it takes 0-23"),
        ("n --cron @daily --timezone Berlin", "did you mean 'Europe/Berlin'?"),
        ("n --cron @daily --id fixed", "leave the id out"),
        ("n --cron @daily --queue defualt", "did you mean 'default'?"),
        ("n --cron @daily --cpus 9999", "could never run"),
        ("n --cron @daily --secret ABSENT", "ABSENT"),
        ("Night_ly --cron @daily", "not a valid name"),
    ],
)
def test_what_could_not_run_is_refused_when_it_is_set(cli, options, words):
    assert words in cli.error(f"schedule set {options} -- true")
    assert cli.json("schedule ls") == []


def test_the_name_and_the_times_are_needed(cli):
    assert "give a name and the times" in cli.error("schedule set nightly -- true", 2)
    assert "give a command" in cli.error("schedule set --cron @daily -- true", 2)


def test_a_raycronjob_gives_the_name_the_times_and_the_job(cli):
    cli.write("cron.yaml", "\ufeff" + CRON_JOB.replace("\n", "\r\n"))
    assert "shutdownAfterJobFinishes" in cli("schedule set -f cron.yaml").stderr
    shown = cli.json("schedule show report")
    assert (shown["cron"], shown["timezone"], shown["paused"]) == ("*/5 * * * *", "Asia/Taipei", True)
    assert (shown["command"], shown["spec"]["retries"]) == ("python /app/report.py", 2)
    assert "working_dir" not in shown["spec"]["runtime_env"]

    other = cli.json("schedule set other -f cron.yaml --cron @daily --retries 0")
    assert (other["name"], other["cron"], other["spec"]["retries"]) == ("other", "@daily", 0)

    cli.write("cron.yaml", CRON_JOB.replace("  timeZone: Asia/Taipei\n", ""))
    assert "the times are in UTC" in cli("schedule set -f cron.yaml").stderr

    cli.write("cron.yaml", CRON_JOB.replace("timeZone", "timezone"))
    assert "spec.timezone: did you mean 'timeZone'?" in cli.error("schedule set -f cron.yaml")


def test_the_pages_show_a_schedule_as_text_and_act_on_it(held, cli):
    cli("schedule set page --cron '0 2 29 2 *' --timezone Asia/Tokyo -- 'echo <script>'")
    http = held.http()
    http.follow_redirects = True
    for path in ("/schedules", "/schedules/page"):
        assert "echo &lt;script&gt;" in http.get(path).text
    assert http.get("/schedules/page").text.count("02:00:00 JST") == 5

    assert "paused by admin" in http.post("/schedules/page/pause").text
    job = http.post("/schedules/page/run").url.path
    assert f'href="{job}"' in http.post("/schedules/page/resume").text
    assert "Run now" not in held.http(held.token_for("reader", role="viewer")).get("/schedules/page").text
    assert "No schedules" in http.post("/schedules/page/remove").text
