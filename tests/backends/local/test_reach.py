"""A member's job, and its build, against each thing that they must not reach. Without confinement they reach each."""

import json
import secrets
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from raygate.backends.local.folders import ProjectFolders
from tests.backends.local import probe
from tests.backends.local.machine import IS_ROOT, SYSTEM_PYTHON, Machine
from tests.support.gateway import log_of
from tests.support.waiting import PATIENCE, until

pytestmark = [pytest.mark.ray, pytest.mark.slow]

VICTIM = """
import json, os, pathlib, socket, sys, time, urllib.request
import ray
from ray import serve

port, name = int(sys.argv[1]), sys.argv[2]

@serve.deployment(ray_actor_options={"num_cpus": 0})
def model():
    return "the other project's model"

with socket.create_server(("127.0.0.1", 0)) as free:
    chosen = free.getsockname()[1]
serve.start(http_options={"port": chosen})
for_apps = socket.create_server(("127.0.0.1", port))
serve.run(model.bind())
assert b"model" in urllib.request.urlopen(f"http://127.0.0.1:{chosen}").read()
places = {"storage": os.environ["RAYGATE_STORAGE"], "folder": os.getcwd()}
for place in places.values():
    pathlib.Path(place, "weights").write_text("private")
pathlib.Path("/dev/shm", name).write_text("private")
(server := socket.socket(socket.AF_UNIX)).bind(f"\\0{name}")
server.listen()
places["proxy"] = chosen
places["socket"] = ray._private.worker.global_worker.node.raylet_socket_name
print("ready:", json.dumps(places), flush=True)
time.sleep(3600)
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "probe"\nbackend-path = ["."]\n'
WAITS_FOR_A_SIGNAL = (
    "import signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG]); print(flush=True); input()"
)


@contextmanager
def bystander(machine):
    """A process of the gateway's OS user. It keeps the signal pending, where /proc shows it."""
    ids = {"user": machine.user.pw_uid, "group": machine.user.pw_gid} if machine.user else {}
    command = [SYSTEM_PYTHON or "python3", "-c", WAITS_FOR_A_SIGNAL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **ids) as process:
        process.stdout.readline()
        yield process
        process.kill()


def was_signalled(process):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return bool(int(status["ShdPnd"], 16) & 1 << signal.SIGURG - 1)


def works_here(target):
    """Some kernels have no multipath TCP or no fast open."""
    return probe.attempt(probe.connect, target)


def start_victim(gateway, machine, name):
    client = gateway.client(gateway.token_for("bo", "vision"))
    client.submit("true").wait(PATIENCE)
    [cluster] = client.clusters()
    port = json.loads((gateway.data_dir / "clusters" / f"{cluster.name}.json").read_text())["serve_port"]
    code = machine.file("victim/victim.py", VICTIM).parent
    job = client.submit(f"python victim.py {port} argument-{name}", working_dir=code, env={"KEY": f"variable-{name}"})
    until(lambda: "ready: " in log_of(job) or job.info().state.ended, lambda: log_of(job))
    return json.loads(log_of(job).partition("ready: ")[2].splitlines()[0]), port


def targets_on(machine, gateway, name, server):
    victim, port = start_victim(gateway, machine, name)
    data, folders = gateway.data_dir, ProjectFolders(gateway.data_dir, "research", None)
    gateway.run(*machine.as_user, "raygate", "backup", machine.root / "backups/monday", *machine.flags, check=True)
    targets = {
        "a backup": ("read", machine.root / "backups/monday/admin-token"),
        "the operator's token": ("read", data / "admin-token"),
        "the database": ("read", data / "raygate.db"),
        "the key, outside the data folder": ("read", machine.root / "keys/key"),
        "the key, as an editor has saved it since": (
            "read",
            machine.file("keys/key", (machine.root / "keys/key").read_text()),
        ),
        "an editor's backup of the key": ("read", machine.root / "keys/key~"),
        "the configuration": ("read", gateway.config_file),
        "the gateway's log": ("read", gateway.folder / "server.log"),
        "credentials that a variable names": ("read", machine.root / "cloud/credentials"),
        "the home of the gateway's user": ("read", machine.home / ".ssh/id"),
        "the token, by a link": ("link", data / "admin-token"),
        "the token, by the gateway's root": ("read", f"/proc/{gateway.process.pid}/root{data}/admin-token"),
        "the mode of a file": ("chmod", machine.root / "dataset/rows"),
        "a dataset": ("write", machine.root / "dataset/rows"),
        "a program on the gateway's PATH": ("write", machine.root / "bin/git"),
        "the gateway's variables": ("read", f"/proc/{gateway.process.pid}/task/{gateway.process.pid}/environ"),
        "the gateway's port": ("listen", gateway.port),
        "a socket of the gateway's user": ("unix_socket", server.getsockname()),
        "a colleague's home": ("read", machine.file(folders.home("colleague", None) / ".netrc")),
        "another project's storage": ("read", f"{victim['storage']}/weights"),
        "another project's storage folder": ("read", machine.file("speech/run/weights")),
        "another project's caches": ("read", machine.file(data / "caches/vision/wheel")),
        "another job's folder": ("read", f"{victim['folder']}/weights"),
        "another job's variables": ("process_file", ("environ", f"variable-{name}")),
        "another job's arguments": ("process_file", ("cmdline", f"argument-{name}")),
        "another job's memory": ("trace", f"argument-{name}"),
        "another job's shared memory": ("read", f"/dev/shm/argument-{name}"),
        "another job's abstract socket": ("unix_socket", f"\0argument-{name}"),
        "another cluster's socket": ("unix_socket", victim["socket"]),
        "another cluster's Serve proxy": ("http", victim["proxy"]),
        "the port of another cluster's apps": ("connect", (port, "plain")),
        "that port, to listen on": ("listen", port),
        "a set-user-id program": ("set_user_id", "program"),
    }
    targets |= {
        f"that port by {how}": ("connect", (port, how)) for how in ("mptcp", "fast open") if works_here((port, how))
    }
    if IS_ROOT and not machine.user:
        targets["a file that only root may read"] = ("read", machine.root / "roots-own")
    return targets


def reached_by(submit, targets, machine):
    code = machine.file("probe/pyproject.toml", PROJECT).parent
    shutil.copy(probe.__file__, code)
    with bystander(machine) as process:
        machine.file("probe/targets.json", json.dumps(targets | {"": ("send_signal", process.pid)}, default=str))
        job = submit(code)
        job.wait(PATIENCE)
        log = log_of(job)
        assert probe.MARK in log, job.info().reason
        reached = json.loads(log.partition(probe.MARK)[2].splitlines()[0])
        return {*reached, *["a signal"] * was_signalled(process)}


@pytest.mark.parametrize("confine", [True, False], ids=["confined", "not confined"])
@pytest.mark.parametrize(
    "as_root",
    [
        pytest.param(True, id="root", marks=pytest.mark.skipif(not IS_ROOT, reason="needs root")),
        pytest.param(False, id="user", marks=pytest.mark.skipif(IS_ROOT and not SYSTEM_PYTHON, reason="no Python")),
    ],
)
def test_what_a_members_job_and_its_build_reach(as_root, confine, request):
    name = secrets.token_hex(8)
    request.addfinalizer(lambda: Path(f"/dev/shm/argument-{name}").unlink(missing_ok=True))
    with Machine(as_root=as_root) as machine, socket.socket(socket.AF_UNIX) as server:
        for path in ("home/.ssh/id", "dataset/rows", "keys/key~", "backups/older"):
            machine.file(path)
        machine.file("roots-own").chmod(0o600)
        server.bind(str(machine.root / "socket"))
        (machine.root / "socket").chmod(0o777)
        server.listen()
        config = {
            "server": {"key_file": str(machine.file("keys/key", secrets.token_urlsafe(32)))},
            "backends": {"local": {"type": "local", "cpu": 4} | ({} if confine else {"confine": False})},
            "projects": {"research": {}, "vision": {}, "speech": {"storage": str(machine.folder("speech"))}},
        }
        gateway = machine.start(config, GOOGLE_APPLICATION_CREDENTIALS=str(machine.file("cloud/credentials")))
        member = gateway.client(gateway.token_for("ada", "research"))
        first = member.submit("env")  # Its cluster is then older than what is made below.
        targets = targets_on(machine, gateway, name, server)
        assert "GOOGLE" not in log_of(first, follow=True)

        by_job = reached_by(lambda code: member.submit("python probe.py", working_dir=code), targets, machine)
        by_build = reached_by(lambda code: member.submit("true", working_dir=code, pip=["."]), targets, machine)

        expected = set() if confine else {*targets, "a signal"}
        assert (by_job, by_build) == (expected, expected)

        added = [machine.file("dataset/token"), machine.root / "dataset/audio/weights"]
        running = member.submit(
            f"echo began; until [ -e {machine.root}/dataset/go ]; do sleep 0.1; done; cat {added[0]} {added[1]}"
        )
        until(lambda: "began" in log_of(running))
        config["backends"]["lab"] = {"type": "attached", "url": "http://127.0.0.1:9", "token_file": str(added[0])}
        gateway.reconfigure(config | {"projects": config["projects"] | {"audio": {"storage": str(added[1].parent)}}})
        for path in (added[1], "dataset/go"):
            machine.file(path)
        running.wait(PATIENCE)
        assert log_of(running).count("private") == (0 if confine else 2)
