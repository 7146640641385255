"""The embedded gateway. The tests of the manual's pages run jobs on it."""

import re
import socket

import httpx2
import psutil
import pytest

from raygate.sdk.login.gateway import ServerRecord
from tests.support.terminal import Terminal


@pytest.fixture
def user(tmp_path):
    user = Terminal(tmp_path)
    yield user
    user.shell("raygate down")


def test_it_starts_once_keeps_its_jobs_and_leaves_no_process(user, monkeypatch):
    monkeypatch.setenv("RAYGATE_HOME", str(user.home))
    assert "was not running" in user("down").stderr
    with user.start("up") as one, user.start("up") as other:
        (url, said), (same_url, said_too) = one.communicate(), other.communicate()
    assert url == same_url and (said + said_too).count("started the embedded gateway") == 1
    link = re.search(r"http://\S+/sign-in/\S+", said)[0]
    assert httpx2.get(link, trust_env=False).status_code < 400
    server = psutil.Process(ServerRecord.read().pid)

    exported = user.json("env")
    assert exported["RAY_API_SERVER_ADDRESS"] == url.strip() and "RAY_ADDRESS" not in exported
    user("queue hold default")
    user("run -d --id kept true")
    assert "ended the embedded gateway" in user.shell("raygate down").stderr
    assert not server.is_running() or server.status() == psutil.STATUS_ZOMBIE

    # Something else has taken its port meanwhile.
    with socket.create_server(("127.0.0.1", httpx2.URL(url.strip()).port)):
        again = user.shell("raygate ls")
    assert "started the embedded gateway" in again.stderr and "sign-in" not in again.stderr
    assert re.search(r"kept +queued", again.stdout)


def test_a_typo_in_its_configuration_is_named(user):
    user.home.mkdir()
    (user.home / "config.yaml").write_text("queus: {}\n")
    done = user.shell("raygate run -- true")
    assert done.returncode == 125
    assert "config.yaml" in done.stderr and "did you mean 'queues'?" in done.stderr


def test_a_stale_record_never_ends_or_trusts_another_process(user):
    user.home.mkdir()
    with psutil.Popen(["sleep", "600"]) as bystander:
        try:
            record = f'{{"pid": {bystander.pid}, "started": 1.0, "url": "http://127.0.0.1:1"}}'
            (user.home / "lock").touch()
            (user.home / "server.json").write_text(record)
            assert "was not running" in user.shell("raygate down").stderr
            assert bystander.poll() is None
        finally:
            bystander.kill()
