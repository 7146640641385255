"""What a confined job can still do, and what it is told when it cannot."""

import tempfile
from pathlib import Path

import pytest

from raygate.backends.local.confinement.jail import kernel, rights
from tests.backends.local.machine import IS_ROOT, SYSTEM_PYTHON, Machine
from tests.support.gateway import log_of
from tests.support.packages import Index
from tests.support.waiting import PATIENCE, until

WORK = """
import multiprocessing, os, pathlib, pty, pwd, socket, sqlite3, subprocess, sys
from multiprocessing import shared_memory
import greeting, ray, raygate_job

dataset, in_temp, opened, scratch = map(pathlib.Path, sys.argv[1:])
assert [path.read_text() for path in (dataset, in_temp, opened)] == ["rows"] * 3
for folder in (scratch, "/tmp", os.environ["TMPDIR"], os.environ["RAYGATE_STORAGE"], "."):
    pathlib.Path(folder, "made-by-a-confined-job").write_text("made")
(cache := pathlib.Path.home() / ".cache/huggingface").mkdir(parents=True)
sqlite3.connect(cache / "model").execute("create table weights (value)")
shared_memory.SharedMemory(create=True, size=2**20).unlink()
with multiprocessing.Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]
pty.openpty()
assert pwd.getpwuid(os.getuid()).pw_name and socket.gethostbyname("localhost")
subprocess.run(["python", "-m", "pip", "install", "--quiet", "later"], check=True)
assert ray.get(ray.remote(lambda: os.path.isdir(os.path.expanduser("~/.cache/huggingface"))).remote())
raygate_job.save_result("done")
"""


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.skipif(IS_ROOT and not SYSTEM_PYTHON, reason="needs a Python that any user may run")
def test_ordinary_work_does_not_notice_and_a_denied_write_names_the_key():
    with Machine(as_root=False) as machine, Index() as index, tempfile.TemporaryDirectory(dir="/tmp") as temp:
        Path(temp).chmod(0o755)
        Path(temp, "rows").write_text("rows")
        paths = [machine.file("data/rows", "rows"), f"{temp}/rows", machine.file("home/shared/rows", "rows")]
        scratch = machine.folder("scratch")
        for name in ("greeting", "later"):
            index.publish(name, "")
        local = {"type": "local", "readable": [str(paths[2].parent)], "writable": [str(scratch)]}
        machine.file("home/.pip/pip.conf", f"[global]\nindex-url = {index.variables['PIP_INDEX_URL']}\n")
        config = {"backends": {"local": local}}
        gateway = machine.start(config | {"profiles": {"default": {"keep_warm": ["default"]}}})
        ada = gateway.client(gateway.token_for("ada"))
        [warm] = until(lambda: [each.name for each in ada.clusters() if each.state == "ready"])

        code = machine.file("code/work.py", WORK).parent
        job = ada.submit(f"python work.py {' '.join(map(str, paths))} {scratch}", working_dir=code, pip=["greeting"])
        assert job.wait(PATIENCE).state == "succeeded", log_of(job)
        assert (job.result(), job.info().cluster) == ("done", warm)
        assert (scratch / "made-by-a-confined-job").exists()
        assert not Path("/tmp/made-by-a-confined-job").exists()

        for command in (f"echo more >{paths[0]}", f"python -c \"open('{paths[2]}', 'w')\""):
            assert "`writable` of back end local" in ada.submit(command).wait(PATIENCE).reason

        gateway.client().delete_cluster(warm)
        until(lambda: warm not in [each.name for each in ada.clusters()])
        look = "ls ~/.cache/huggingface"
        assert log_of(ada.submit(look), follow=True) == "model\n"
        assert "No such file" in log_of(gateway.client(gateway.token_for("bo")).submit(look), follow=True)


def test_no_job_runs_without_installer_settings_that_it_may_not_read():
    with Machine(as_root=True) as machine:
        machine.file("home/.config/pip/pip.conf", "[global]\nindex-url = http://ada:hunter2@127.0.0.1:9/simple\n")
        job = machine.start({}).client().submit("true", pip=["private-package"])
        until(lambda: (info := job.info()).state == "queued" and "pip.conf holds credentials" in info.reason)
        assert "hunter2" not in job.info().reason


def forbid_mounts():
    """A process under Landlock may mount nothing, as in a container that forbids it."""
    kernel.prctl(38, 1)
    rights.landlock(["/"], ["/"], [], [])


def test_a_machine_that_cannot_confine_says_so_at_start_and_in_each_waiting_job(start_gateway):
    gateway = start_gateway(prepare=forbid_mounts)
    assert "this machine cannot confine jobs" in gateway.log
    for job in (gateway.client().submit("true"), gateway.client().submit("true", pip=["unbuilt"])):
        reason = until(
            lambda job=job: (info := job.info()).state == "queued" and "cannot" in info.reason and info.reason
        )
        assert "this machine cannot confine jobs: mount: Operation not permitted" in reason
        assert "confine: false" in reason
