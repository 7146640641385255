"""Runs the `sh` blocks of the README and of the getting-started page. Other kinds of block are only shown."""

import re
from pathlib import Path

import psutil
import pytest

from raygate.backends.local.processes import MARKER
from tests.support.terminal import Terminal
from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
TEAM_ADDRESS = "https://raygate.example.com"
_SETTING_UP = ("pip install", "make ", "git clone", "cd raygate", "python -m venv", "python3 -m venv", ". .venv")

pytestmark = pytest.mark.ray


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return "\n".join(line for line in "".join(blocks).splitlines() if not line.startswith(_SETTING_UP))


def follow(reader, script):
    assert not re.search(r"://(?!127\.0\.0\.1[:/])", script), "a command that is run may name no other machine"
    done = reader.shell(script, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def processes_of(reader):
    """The embedded gateway, and the processes of its clusters."""
    clusters = {path.stem for path in reader.home.glob("clusters/*")}
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if str(reader.home) in (process.info["cmdline"] or ())
        or (process.info["environ"] or {}).get(MARKER) in clusters
    ]


@pytest.fixture
def reader(tmp_path):
    reader = Terminal(tmp_path)
    (reader.folder / "examples").symlink_to(ROOT / "examples")
    yield reader
    reader.shell("raygate down")


def test_getting_started(reader, start_held):
    team = start_held()
    reader.write("admin-token", team.token)
    alone, down, in_a_team = commands("docs/getting-started.md").partition("raygate down\n")

    done = follow(reader, alone)
    assert done.stderr.count("started the embedded gateway") == 1
    assert done.stdout.count("summarised 300000 requests") == 2
    assert '"loss": 0.01' in done.stdout and "\nhello from Ray\n" in done.stdout
    states = {job["id"]: job["state"] for job in reader.json("ls")}
    assert states == dict.fromkeys(["first", "fit", "from-ray"], "succeeded")

    running = processes_of(reader)
    assert {"raylet", "gcs_server"} <= {process.name() for process in running if process.is_running()}
    assert "removed 1 local cluster" in follow(reader, down).stderr
    assert not [process for process in running if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]

    assert (
        "as researcher (member of project default)" in follow(reader, in_a_team.replace(TEAM_ADDRESS, team.url)).stderr
    )


def test_the_readme(reader):
    script = commands("README.md")
    assert "raygate run" in script
    follow(reader, script)
