"""The first release, built from this repository's history, to test upgrades from."""

import atexit
import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.gateway import clean_environment
from tests.support.waiting import PATIENCE

COMMIT = "8513238"
_ROOT = Path(__file__).parents[2]


@functools.cache
def installed():
    """A folder that holds the release's unpacked wheel. On PYTHONPATH, it hides the code under test."""
    if subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=_ROOT, capture_output=True).returncode:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"this needs the release, commit {COMMIT}; use a full clone, or run `git fetch --unshallow`")
    folder = Path(tempfile.mkdtemp(prefix="raygate-release-"))
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["git", "archive", "--output", folder / "source.tar", COMMIT], cwd=_ROOT, check=True)
    shutil.unpack_archive(folder / "source.tar", folder / "source")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=folder / "source", check=True)
    (wheel,) = (folder / "source/dist").glob("*.whl")
    shutil.unpack_archive(wheel, folder / "site", "zip")
    found = _python(["-c", "import raygate; print(raygate.__file__)"], clean_environment(), folder / "site", folder)
    assert Path(found.stdout.strip()).is_relative_to(folder)
    return folder / "site"


def python(*arguments, env, cwd, code=0, stdin=None):
    """Run Python with the release in place of the code under test, and return what it printed."""
    done = _python(arguments, env, installed(), cwd, stdin)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def restore(backup, gateway):
    """Fill an unstarted gateway's storage with the release's own `raygate restore`, so in the release's format."""
    arguments = ["-m", "raygate", "restore", backup, *_places(gateway)]
    python(*arguments, env=clean_environment(**gateway.env), cwd=gateway.folder)


@contextlib.contextmanager
def serving(gateway):
    """Run the release's server on an unstarted gateway's storage. `gateway.start()` afterwards is the upgrade."""
    command = [sys.executable, "-m", "raygate", "server", *_places(gateway), "--port", "0"]
    environment = clean_environment(**gateway.env, PYTHONPATH=str(installed()))
    prepare, gateway.prepare = gateway.prepare, functools.partial(os.execve, sys.executable, command, environment)
    yield gateway.start()
    gateway.stop()
    gateway.prepare = prepare


def _places(gateway):
    return ["--config", str(gateway.config_file), "--data-dir", str(gateway.data_dir)]


def _python(arguments, env, site, cwd, stdin=None):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=env | {"PYTHONPATH": str(site)},
        cwd=cwd,
        input=stdin or "",
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
