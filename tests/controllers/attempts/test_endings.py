"""How jobs end on real Ray. They run side by side, and each test looks at one."""

from types import SimpleNamespace

import pytest

from tests.support.gateway import log_of, reaches
from tests.support.waiting import is_running, until

pytestmark = pytest.mark.slow

# It takes longer than the 3 s that Ray alone would give it.
HANDLER = "trap 'sleep 3.5; echo saved; exit' TERM; echo ready; while :; do sleep 0.1; done"
EXHAUSTS = "ulimit -v 500000; python -c 'bytearray(2**30)'"


@pytest.fixture(scope="module")
def gateway(start_for_module, ray_head):
    profiles = {"default": {"stop_grace": "60s"}, "hasty": {"stop_grace": "1s"}}
    return start_for_module({"backends": {"ray": ray_head.backend()}, "profiles": profiles})


@pytest.fixture(scope="module")
def jobs(gateway):
    client = gateway.client()
    return SimpleNamespace(
        code=client.submit("echo trouble >&2; exit 42"),
        signal=client.submit("kill -SEGV $$"),
        killed_child=client.submit("sh -c 'kill -KILL $$'; exit"),
        memory=client.submit(EXHAUSTS),
        absent=client.submit("no-such-program"),
        handler=client.submit(HANDLER),
        deaf=client.submit("trap '' TERM; echo $$; exec sleep 600", profile="hasty"),
        late=client.submit("echo began; sleep 600", timeout="2s", retries=2),
        flaky=client.submit("echo try $RAYGATE_ATTEMPT; exit $((3 - RAYGATE_ATTEMPT))", retries=5),
        odd_bytes=client.submit(r"printf 'a\377\376b\0\n10%%\r50%%\r100%%\r\nno line end'"),
    )


@pytest.mark.parametrize(
    ("name", "exit_code", "shell_code", "words"),
    [
        ("code", 42, 42, "the command exited with code 42"),
        ("signal", -11, 139, "the command was killed by SIGSEGV"),
        ("killed_child", 137, 137, "killed by SIGKILL, most often for running out of memory"),
        ("memory", 1, 1, "ran out of memory"),
        ("absent", 127, 127, "the command exited with code 127"),
    ],
)
def test_the_api_and_the_cli_give_the_code_and_name_the_cause(gateway, jobs, name, exit_code, shell_code, words):
    job = getattr(jobs, name)
    ended = job.wait()
    assert (ended.state, ended.cause, ended.exit_code, ended.attempts) == ("failed", "exit", exit_code, 1)
    assert words in ended.reason
    waited = gateway.run("raygate", "wait", job.id)
    assert waited.returncode == shell_code
    assert words in waited.stderr


def test_a_handler_of_sigterm_gets_its_grace(jobs):
    until(lambda: "ready" in log_of(jobs.handler))
    assert jobs.handler.stop().state == "stopping"
    assert jobs.handler.wait().state == "stopped"
    assert log_of(jobs.handler).endswith("saved\n")


def test_a_job_that_ignores_sigterm_is_killed_after_its_grace(jobs):
    pid = int(until(lambda: log_of(jobs.deaf)))
    jobs.deaf.stop()
    reaches(jobs.deaf, "stopped")
    until(lambda: not is_running(pid), "its process to end", patience=30)


def test_a_job_past_its_time_limit_fails_keeps_its_log_and_is_not_retried(jobs):
    ended = jobs.late.wait()
    assert (ended.state, ended.cause, ended.attempts) == ("failed", "timeout", 1)
    assert ended.reason == "it ran past its time limit of 2s"
    assert log_of(jobs.late).startswith("began\n")


def test_each_retry_has_its_own_log_and_code_and_one_followed_log_runs_through_them(jobs):
    followed = log_of(jobs.flaky, follow=True)
    assert jobs.flaky.info().state == "succeeded"
    assert [attempt.exit_code for attempt in jobs.flaky.attempts()] == [2, 1, 0]
    assert [log_of(jobs.flaky, attempt=number) for number in (1, 2, 3)] == ["try 1\n", "try 2\n", "try 3\n"]
    assert [line for line in followed.splitlines() if line] == [
        "try 1",
        "[raygate] attempt 2; the one before ended: the command exited with code 2",
        "try 2",
        "[raygate] attempt 3; the one before ended: the command exited with code 1",
        "try 3",
    ]


def test_a_log_keeps_its_exact_bytes(jobs):
    printed = b"a\xff\xfeb\0\n10%\r50%\r100%\r\nno line end"
    assert b"".join(jobs.odd_bytes.logs(follow=True)) == printed
    assert b"".join(jobs.odd_bytes.logs(tail=1)) == b"no line end"
