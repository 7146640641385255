"""Starting one Ray head that listens on loopback and contacts nothing outside."""

import contextlib
import functools
import itertools
import json
import math
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from raygate.backends.local.processes import MARKER
from raygate.backends.local.python_env import make_python_env
from raygate.domain.errors import Unavailable
from raygate.domain.quantities import Resources, custom_resources

_SMALLEST_OBJECT_STORE = 80 * 2**20
_OBJECT_STORE_SHARE = 0.3  # As in Ray.
_LARGEST_OBJECT_STORE_ON_MACOS = 2 * 2**30  # Ray refuses to start with more.
_SHARED_MEMORY = Path("/dev/shm")
_PORTS = range(20_000, 30_000)  # Between those of stock Ray's workers and Kubernetes' node ports.


@dataclass(frozen=True, kw_only=True)
class Launch:
    name: str
    token: str
    resources: Resources
    gpus: list[str]
    folder: Path
    """Ray's temp dir. It must be short, since socket paths stop at 107 bytes."""
    cache: Path
    user: pwd.struct_passwd
    env: dict[str, str]


def os_user(run_as: str | None) -> pwd.struct_passwd:
    if run_as is None:
        # A container may run under an id that has no entry, and HOME beats the entry where there is one.
        name = os.environ.get("USER", str(os.geteuid()))
        return pwd.struct_passwd((name, "", os.geteuid(), os.getegid(), "", str(Path.home()), "/bin/sh"))
    try:
        user = pwd.getpwnam(run_as)
    except KeyError:
        raise Unavailable(f"the project's run_as user {run_as!r} does not exist on the gateway's machine") from None
    if os.geteuid() not in (0, user.pw_uid):
        raise Unavailable(f"to run clusters as {run_as!r}, the gateway must run as root")
    return user


def start_head(launch: Launch, output: Path) -> tuple[subprocess.Popen[bytes], int, int]:
    """The process, in a session of its own so that it outlives the gateway; its dashboard's port; one for Serve."""
    home = launch.folder / "home"
    home.mkdir()
    (launch.folder / "tmp").mkdir()
    # With this file in HOME, Ray does not ask cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    python = make_python_env(launch.folder / "python")
    user = launch.user
    other_user = user.pw_uid != os.geteuid()
    if other_user:
        for path in (*launch.folder.rglob("*"), launch.folder):
            os.lchown(path, user.pw_uid, user.pw_gid)

    gcs, dashboard, client, dashboard_metrics, autoscaler_metrics, serve = free_ports(6)
    ports = [f"--port={gcs}", f"--dashboard-port={dashboard}", f"--ray-client-server-port={client}"]
    any_ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    command = [str(python), "-m", "ray.scripts.scripts", "start", "--head", "--block", "--dashboard-host=127.0.0.1"]
    metric_ports = {"DASHBOARD_METRIC_PORT": str(dashboard_metrics), "AUTOSCALER_METRIC_PORT": str(autoscaler_metrics)}
    with output.open("wb") as file:
        process = subprocess.Popen(
            [*command, f"--temp-dir={launch.folder}", *ports, *any_ports, *_resource_flags(launch)],
            env=_environment(launch, home, python) | metric_ports,
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            user=user.pw_uid if other_user else None,
            group=user.pw_gid if other_user else None,
            extra_groups=os.getgrouplist(user.pw_name, user.pw_gid) if other_user else None,
        )
    return process, dashboard, serve


def free_ports(count: int) -> list[int]:
    """Ray binds them seconds later, so they lie below those that the kernel hands out meanwhile, and do not repeat."""
    return list(itertools.islice(filter(_is_free, itertools.islice(_port_sequence(), len(_PORTS))), count))


@functools.cache
def _port_sequence() -> Iterator[int]:
    return itertools.islice(itertools.cycle(_PORTS), secrets.randbelow(len(_PORTS)), None)


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind(("127.0.0.1", port))
        return True
    return False


def _resource_flags(launch: Launch) -> list[str]:
    resources = launch.resources
    object_store = resources["memory"] * _OBJECT_STORE_SHARE
    if sys.platform == "darwin":
        object_store = min(object_store, _LARGEST_OBJECT_STORE_ON_MACOS)
    if _SHARED_MEMORY.is_dir():
        object_store = min(object_store, shutil.disk_usage(_SHARED_MEMORY).free * 0.9)
    return [
        f"--num-cpus={math.ceil(resources.get('cpu', 1))}",
        f"--num-gpus={len(launch.gpus)}",
        f"--memory={int(resources['memory'])}",
        f"--object-store-memory={int(max(object_store, _SMALLEST_OBJECT_STORE))}",
        f"--resources={json.dumps(custom_resources(resources))}",
    ]


def _environment(launch: Launch, home: Path, python: Path) -> dict[str, str]:
    """Built from nothing but PATH, since every job inherits it."""
    programs = [str(python.parent), str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    adjustable = {
        "PATH": os.pathsep.join(programs),
        "LANG": "C.UTF-8",
        "USER": launch.user.pw_name,
        "TMPDIR": str(launch.folder / "tmp"),  # Killed processes leave files, which so go with the cluster.
        "PIP_CACHE_DIR": str(launch.cache / "pip"),
        "UV_CACHE_DIR": str(launch.cache / "uv"),
        # Workers that are started ahead have no runtime env, and so could serve none of our jobs.
        "RAY_prestart_worker_first_driver": "0",
        "RAY_DASHBOARD_ENABLE_PROFILING": "1",  # For stacks. Whoever has the token can run code on it anyway.
        # Ray's agent keeps the metrics of every worker that ever ran, which is 0.13 MiB for each job.
        "RAY_enable_metrics_collection": "0",
        "RAY_maximum_gcs_destroyed_actor_cached_count": "10000",
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        "RAY_JOB_START_TIMEOUT_SECONDS": str(10**8),  # Raygate keeps the time.
    }
    fixed = {
        MARKER: launch.name,
        "SPT_NOENV": "1",  # Or a worker's new process title would overwrite the marker.
        "HOME": str(home),
        "CUDA_VISIBLE_DEVICES": ",".join(launch.gpus),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": launch.token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes the node's address 127.0.0.1.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray reports even that reports are off.
    }
    return adjustable | launch.env | fixed
