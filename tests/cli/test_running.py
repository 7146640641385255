"""Jobs that really run, on the shared Ray cluster."""

import json
import re

import pytest

from tests.support.flaky_link import FlakyLink
from tests.support.stand_in import roomy
from tests.support.terminal import Terminal, read_until

pytestmark = pytest.mark.slow

# Started together, so that the tests wait for Ray once.
JOBS = {
    "exits": "'echo one; echo two; printf \"\\377\\rend\"; exit 42'",
    "killed": "'kill -TERM $$'",
    "slow": "--timeout 1s sleep 600",
    "retried": "--retries 1 'echo attempt $RAYGATE_ATTEMPT; test $RAYGATE_ATTEMPT = 2'",
    "called": "--args '{\"sides\": [3, 4]}' shapes:area",
}


@pytest.fixture(scope="module")
def user(start_for_module, ray_head, tmp_path_factory):
    config = {"backends": {"ray": ray_head.backend()}, "queues": {"default": {"quota": {"default": {"cpu": 20}}}}}
    gateway = start_for_module(config)
    user = Terminal(tmp_path_factory.mktemp("user"), gateway)
    user.gateway = gateway
    user.write("shapes.py", "import math\ndef area(sides):\n    return {'area': math.prod(sides)}\n")
    for job_id, flags in JOBS.items():
        user(f"run --detach --id {job_id} {flags}")
    return user


@pytest.mark.parametrize(
    ("job_id", "code", "words"),
    [("exits", 42, "42"), ("killed", 143, "SIGTERM"), ("slow", 124, "1s"), ("retried", 0, "succeeded")],
)
def test_wait_exits_as_the_job_did(user, job_id, code, words):
    assert words in user(f"wait {job_id}", code=code).stderr.splitlines()[-1]


def test_logs(user):
    assert user("logs -f exits").stdout_bytes == user("logs exits").stdout_bytes == b"one\ntwo\n\xff\rend"
    assert user("logs exits --tail 2").stdout_bytes == user("logs -f exits -n 2").stdout_bytes == b"two\n\xff\rend"
    assert re.findall("^attempt .", user("logs -f retried").stdout, re.MULTILINE) == ["attempt 1", "attempt 2"]
    assert user("logs retried --attempt 1").stdout == "attempt 1\n"
    assert re.search(r"\n1 .* 1 +exit .*\n2 .* 0 ", user("status retried").stdout)


def test_results(user):
    assert json.loads(user("result called").stdout) == {"area": 12}
    assert user("result retried").stdout == "null\n"
    assert "failed" in user.error("result exits", 42)


def test_run_keeps_the_log_and_its_own_remarks_apart(user):
    done = user("run -- sh -c 'ls shapes.py; exit 3'", code=3)
    assert done.stdout == "shapes.py\n"
    assert all(line.startswith("raygate: ") for line in done.stderr.splitlines())


def test_progress_shows_in_run_and_status_until_the_job_is_stopped(user):
    code = "import raygate_job, time; raygate_job.report_progress(0.25, 'epoch 1'); time.sleep(600)"
    with user.start(f'run --id training -- python -c "{code}"') as run:
        assert read_until(run.stderr, "progress: 25% epoch 1").count("running") == 1
        assert re.search(r"Progress: +25% epoch 1", user("status training").stdout)
        [cluster] = user.column("cluster ls", "NAME")[:1]
        assert "--force" in user.error(f"cluster rm {cluster}")
        assert "job training stopped" in user("stop training").stderr
        assert run.wait() == 120


def test_a_terminal_is_left_with_the_log_and_no_status_line(user):
    shown, code = user.on_a_screen("run --id shown -- echo hello")
    lines = [line.rpartition("\r\x1b[K")[2] for line in shown.split("\r\n")]
    assert code == 0 and "\r\x1b[K[" in shown
    assert "hello" in lines and lines[-2:] == ["raygate: job shown succeeded", ""]
    assert not any(line.startswith("[") for line in lines)


def test_a_followed_log_resumes_over_a_link_that_breaks_five_times(user, tmp_path):
    script = f"for n in 0 1 2 3 4 5; do until [ -e {tmp_path}/$n ]; do sleep 0.02; done; seq ${{n}}01 ${{n}}99; done"
    follower = Terminal(tmp_path, user.gateway)
    with FlakyLink(user.gateway) as link:
        follower.variables["RAYGATE_ADDRESS"] = link.url
        with follower.start(f"run --no-working-dir '{script}'") as run:
            log = ""
            for batch in range(6):
                if batch:
                    link.cut_reply_at(b"event: log")
                (tmp_path / str(batch)).touch()
                log += read_until(run.stdout, f"{batch * 100 + 99}\n")
            log += run.stdout.read()
            assert run.wait() == 0
    assert link.cuts == 5
    assert log.split() == [str(number) for number in range(600) if number % 100]


def test_each_fault_of_a_cluster_has_its_own_exit_code(start_gateway, stand_in, tmp_path):
    user = Terminal(tmp_path, start_gateway(roomy(), prepare=stand_in.prepare))
    user("run 'setup fail'", code=121)
    user("run --start-timeout 0.5s 'setup 600'", code=123)
    with user.start("run --id doomed hold") as run:
        read_until(run.stderr, "running")
        user(f"cluster rm --force {user.json('status doomed')['cluster']}")
        assert run.wait() == 122
