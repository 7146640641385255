"""The released SDK and CLI, against this server."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support import release
from tests.support.history import CONFIG


@pytest.fixture
def python(start_gateway, stand_in, tmp_path):
    """Runs the release in a user's folder, pointed at a gateway."""
    gateway = start_gateway(CONFIG, prepare=stand_in.prepare)
    (tmp_path / "hello.txt").write_text("hello\n")
    return lambda *words, **options: release.python(*words, env=gateway.user_environment(), cwd=tmp_path, **options)


def test_the_sdk(python):
    assert python(Path(__file__).with_name("released_round.py")) == "done\n"


def test_the_cli(python):
    def raygate(line, **options):
        return python("-m", "raygate", *shlex.split(line), **options)

    raygate("secret set PASSWORD", stdin="not a real password")
    assert raygate("run --id first --secret PASSWORD 'cat hello.txt; printenv PASSWORD'") == "hello\n***\n"
    assert raygate("logs first --tail 1") == "***\n"
    assert "submitted by admin" in raygate("status first --events")
    raygate("run --id failing 'exit 3'", code=3)
    raygate("rerun failing --id again", code=3)
    raygate("rm failing")
    raygate("queue hold later")
    raygate("run --id waiting --queue later --detach true")
    assert "held" in raygate("queue ls")
    raygate("stop waiting")
    raygate("wait first")
    states = {job["id"]: job["state"] for job in json.loads(raygate("ls --json"))}
    assert states == {"first": "succeeded", "again": "failed", "waiting": "stopped"}
    assert "rg-default-" in raygate("cluster ls")

    raygate("program push greet 'cat hello.txt'")
    raygate("program run greet --id called")
    assert raygate("logs called") == "hello\n"
    raygate("file put hello.txt")
    assert "hello.txt" in raygate("file ls")
    raygate("app deploy shop:app --name shop --queue later --detach")
    assert "shop" in raygate("app ls")
    raygate("token create --user ada")
    assert "ada" in raygate("token ls")
    assert "job.remove" in raygate("audit")
