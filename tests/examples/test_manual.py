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

pytestmark = [pytest.mark.ray, pytest.mark.slow]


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
        for process in psutil.process_iter(["name", "cmdline", "environ"])
        if str(reader.home) in (process.info["cmdline"] or ())
        or (process.info["environ"] or {}).get(MARKER) in clusters
    ]


@pytest.fixture
def reader(tmp_path):
    reader = Terminal(tmp_path)
    (reader.folder / "examples").symlink_to(ROOT / "examples")
    yield reader
    reader.shell("raygate down")


def test_the_readme_and_getting_started(reader, start_held):
    """Both pages reach `raygate down` before it is run, so that one cluster serves them."""
    (readme, readme_rest), (page, page_rest) = (
        commands(name).split("raygate down", 1) for name in ("README.md", "docs/getting-started.md")
    )
    done = follow(reader, readme)
    assert done.stderr.count("started the embedded gateway") == 1
    assert "summarised 300000 requests" in done.stdout

    done = follow(reader, page)
    assert done.stdout.count("summarised 300000 requests") == 2
    assert '"loss": 0.01' in done.stdout and "\nhello from Ray\n" in done.stdout
    jobs = reader.json("ls")
    assert [job["id"] for job in jobs[:3]] == ["from-ray", "fit", "first"]
    assert {job["state"] for job in jobs} == {"succeeded"}

    running = processes_of(reader)
    assert {"raylet", "gcs_server"} <= {process.info["name"] for process in running}
    assert "removed 1 local cluster" in follow(reader, f"raygate down{readme_rest}").stderr
    assert not [process for process in running if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]

    team = start_held()
    reader.write("admin-token", team.token)
    done = follow(reader, page_rest.replace(TEAM_ADDRESS, team.url))
    assert "as researcher (member of project default)" in done.stderr
