"""What a confined command sees on machines that are set up in other ways. No Ray is needed for that."""

import os
import subprocess
from pathlib import Path

import pytest

from raygate.backends.base import BackendContext, GatewayHost
from raygate.backends.local.confinement import starting
from raygate.backends.local.confinement.checks import check_backup_place
from raygate.backends.local.confinement.confiner import Confiner
from raygate.backends.local.folders import ProjectFolders, os_user
from raygate.domain.errors import Invalid
from tests.backends.configs import configure
from tests.backends.local.machine import IS_ROOT, Machine


@pytest.fixture
def machine():
    with Machine(as_root=True) as machine:
        yield machine


def confined(machine, command, local=None, former=(), **sections):
    """Return what a shell command prints in a cluster of project a."""
    config = configure(backends={"local": {"type": "local"} | (local or {})}, **sections)
    context = BackendContext(lambda: config, "", machine.folder("data"), GatewayHost(storage_folders=set(former)))
    folders = ProjectFolders(context.data_dir, "a", None)
    confinement = Confiner(config.backends["local"], context).for_cluster(folders, machine.folder("own"), (), {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    shell = starting.start(["/bin/sh", "-c", command], os_user(None), confinement, cwd=machine.root, **streams)
    return shell.communicate()[0].decode()


def test_a_key_is_hidden_with_its_editors_copies_and_nothing_else(machine):
    for name in ("key", "key~", ".key.swp", "key.bak", "keypoints/rows", "monkey"):
        machine.file(f"work/{name}")
    (machine.root / "work/self").symlink_to("/proc/self/comm")
    server = {"key_file": str(machine.root / "work/key")}
    assert confined(machine, "ls -A work; cat work/self", server=server).split() == [
        "keypoints",
        "monkey",
        "self",
        "cat",
    ]


@pytest.mark.skipif(not IS_ROOT, reason="needs root")
def test_roots_jobs_reach_what_is_opened_in_another_users_closed_home_and_nothing_else_there(machine):
    shown, _ = machine.file("ada/venv/module", "shown"), machine.file("ada/notes")
    os.chown(machine.root / "ada", 65534, 65534)
    (machine.root / "ada").chmod(0o750)
    assert confined(machine, "cat ada/venv/module ada/notes 2>&-", {"readable": [str(shown.parent)]}) == "shown"


def test_a_former_storage_folder_is_open_only_if_no_other_project_had_it(machine):
    shared, own = (machine.file(f"{name}/job/weights", name).parents[1] for name in ("shared", "former"))
    former = [("a", str(shared)), ("b", str(shared)), ("a", str(own))]
    projects = {name: {"storage": str(shared / name)} for name in "ab"}
    command = "cat former/job/weights; touch shared/a/new former/new; echo; ls shared"
    assert confined(machine, command, former=former, projects=projects).split() == ["former", "a"]


def test_a_cluster_that_has_booked_no_device_has_only_the_plain_ones(machine):
    plain = {"null", "zero", "full", "random", "urandom", "tty", "infiniband", "shm", "pts", "ptmx", "fd"}
    assert set(confined(machine, "ls /dev").split()) - plain == {"stdin", "stdout", "stderr"}


def test_a_backup_is_refused_where_jobs_can_write():
    config = configure(backends={"local": {"type": "local", "readable": ["/data"], "writable": ["/data/scratch"]}})
    check_backup_place(config, Path("/data/backups/monday"))
    with pytest.raises(Invalid, match="jobs can write to /data/scratch"):
        check_backup_place(config, Path("/data/scratch/monday"))
