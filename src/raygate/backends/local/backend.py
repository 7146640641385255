"""The `local` back end. Each cluster has a record in the data folder, by which any later gateway knows it."""

import asyncio
import contextlib
import importlib.util
import json
import math
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import psutil

from raygate.backends.base import ClusterStatus, Phase
from raygate.backends.local import pod, processes
from raygate.backends.local.config import LocalConfig
from raygate.backends.local.environments.cache import EnvironmentCache
from raygate.backends.local.launch import Launch, os_user, start_head
from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.environments.runtime_env import REMOVE_UNUSED_FOLDERS
from raygate.domain.errors import Invalid, Unavailable, missing_extra
from raygate.domain.names import random_name
from raygate.domain.views import NodeInfo
from raygate.rayclient.endpoint import Endpoint, token_header

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_SHUTDOWN_GRACE = 5.0
_SHORT_TEMP = Path("/tmp")  # TMPDIR can be too long for Ray's sockets.
# One for all local back ends, so that two clusters cannot pick the same GPU, and a delete cannot overtake a start.
_RECORDS_THREAD = ThreadPoolExecutor(1, "local-clusters")


@dataclass(frozen=True, kw_only=True)
class _Record:
    folder: str
    gpus: list[str]
    dedicated_cpu: float
    gpu_share: float = 1
    """How much of each of its GPUs it has booked."""
    pid: int | None = None
    """Unset if the gateway died while it was starting the process."""
    started: float = 0
    port: int = 0
    serve_port: int = 0

    def head(self) -> psutil.Process | None:
        return processes.find(self.pid, self.started) if self.pid else None


class LocalBackend:
    owns_clusters = True

    def __init__(self, config: LocalConfig, data_dir: Path) -> None:
        self._config = config
        self._records = data_dir / "clusters"
        self._caches = data_dir / "caches"
        self._location = ""
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._terminated_at: dict[str, float] = {}

    async def location(self) -> str:
        self._location = self._location or await _in_order(self._name_the_folder)
        return self._location

    async def check(self, spec: ClusterSpec) -> None:
        await _in_order(self._check_machine, spec)

    async def ensure(self, name: str, spec: ClusterSpec, token: str) -> None:
        if record := await _in_order(self._read, name):
            if record.pid:
                return
            await self._remove(name, record)
        await _in_order(self._start, name, spec, token)

    async def observe(self, name: str, spec: ClusterSpec, token: str) -> ClusterStatus:
        return await _in_order(self._observe, name, spec, token)

    async def delete(self, name: str, spec: ClusterSpec | None) -> bool:
        record = await _in_order(self._read, name)
        if record is None:
            return True
        return await _in_order(self._shut_down, name, record) and await self._remove(name, record)

    async def names(self) -> set[str]:
        return await _in_order(lambda: {path.stem for path in self._records.glob("*.json")})

    async def close(self) -> None:
        pass

    def environments(self, project: str, run_as: str | None) -> EnvironmentCache | None:
        """None if the project's user cannot be used, or has no home to keep them in."""
        with contextlib.suppress(Invalid, Unavailable):
            user = os_user(run_as)
            if not run_as or Path(user.pw_dir).is_dir():
                return EnvironmentCache(self._cache(project, run_as) / "environments", user, self._config.env)
        return None

    def _name_the_folder(self) -> str:
        """Its clusters belong to whoever has their records, even if the machine gets another name."""
        path = self._records / "location"
        self._records.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            path.symlink_to(f"the data folder {random_name(8)} on {socket.gethostname()}")  # Made whole or not at all.
        return str(path.readlink())

    def _cache(self, project: str, run_as: str | None) -> Path:
        return (Path(os_user(run_as).pw_dir, ".cache", "raygate") if run_as else self._caches) / project

    def _check_machine(self, spec: ClusterSpec) -> None:
        if importlib.util.find_spec("ray") is None:
            raise Unavailable(str(missing_extra("local", "a local cluster")))
        os_user(spec.run_as)
        self._records.mkdir(parents=True, exist_ok=True)
        for folder in (_SHORT_TEMP, self._records):
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"room")

    def _start(self, name: str, spec: ClusterSpec, token: str) -> None:
        self._check_machine(spec)
        resources = {"memory": float(self._config.memory or 0)} | spec.largest()
        gpus = self._free_gpus(spec)[: _gpu_count(spec)]
        if len(gpus) < _gpu_count(spec):
            return
        user = os_user(spec.run_as)
        folder = _SHORT_TEMP / f"raygate-{random_name(10)}"
        dedicated_cpu = 0 if spec.shared else resources.get("cpu", 0)
        record = _Record(folder=str(folder), gpus=gpus, gpu_share=_gpu_share(spec), dedicated_cpu=dedicated_cpu)
        launch = Launch(
            name=name,
            token=token,
            resources=resources,
            gpus=gpus,
            folder=folder,
            cache=self._cache(spec.project, spec.run_as),
            user=user,
            env=(REMOVE_UNUSED_FOLDERS if spec.shared else {})
            | pod.field_variables(name, spec, resources)
            | self._config.env,
        )
        self._write(name, record)
        folder.mkdir(mode=0o700)
        pod.write_mounts(spec.pod, folder)
        try:
            process, port, serve_port = start_head(launch, self._output(name))
        except PermissionError:
            raise Invalid(f"the user {user.pw_name} may not run the Python in which Raygate is installed") from None
        self._children[name] = process
        started = processes.started_at(psutil.Process(process.pid))
        self._write(name, replace(record, pid=process.pid, started=started, port=port, serve_port=serve_port))

    def _observe(self, name: str, spec: ClusterSpec, token: str) -> ClusterStatus:
        record = self._read(name)
        if record is None and (free := len(self._free_gpus(spec))) < _gpu_count(spec):
            reason = f"it needs {_gpu_count(spec)} gpu and other clusters leave {free}"
            return ClusterStatus(phase=Phase.QUEUED, reason=reason, wants_room=True)
        if record is None or record.pid is None:
            return ClusterStatus(phase=Phase.ABSENT)
        # Until this file exists, a job could take another cluster on this machine for its own.
        announced = Path(record.folder, "ray_current_cluster").exists()
        if record.head() is None:
            why = "" if announced else f": {self._last_words(name)}"
            return ClusterStatus(phase=Phase.FAILED, reason=f"its Ray process has ended{why}")
        nodes = [NodeInfo(name=f"pid {record.pid}", group="head", status="Running", host=None)]
        if not announced:
            crowded = sum(other.dedicated_cpu for other in self._all()) > (self._config.cpu or 0)
            return ClusterStatus(phase=Phase.STARTING, reason="Ray is starting", nodes=nodes, wants_room=crowded)
        home = os_user(spec.run_as).pw_dir  # A run_as user's caches are in it, but a system user may have none.
        return ClusterStatus(
            phase=Phase.UP,
            nodes=nodes,
            endpoint=Endpoint(url=f"http://127.0.0.1:{record.port}", headers=token_header(token)),
            serve_endpoint=Endpoint(url=f"http://127.0.0.1:{record.serve_port}"),
            job_env={"HOME": home},
            gpus=record.gpus,
            moved_mounts=pod.moved_mounts(spec.pod, Path(record.folder)),
            caches_downloads=not spec.run_as or Path(home).is_dir(),
        )

    def _shut_down(self, name: str, record: _Record) -> bool:
        """Ask the head to end. True once it has, or its grace is over."""
        if not (head := record.head()):
            return True
        if name not in self._terminated_at:
            self._terminated_at[name] = time.monotonic()
            with contextlib.suppress(psutil.NoSuchProcess):
                head.terminate()
        return time.monotonic() - self._terminated_at[name] >= _SHUTDOWN_GRACE

    async def _remove(self, name: str, record: _Record) -> bool:
        if await asyncio.to_thread(processes.kill_marked, name):
            return False
        await asyncio.to_thread(shutil.rmtree, record.folder, ignore_errors=True)
        await _in_order(self._forget, name)
        return True

    def _forget(self, name: str) -> None:
        if child := self._children.pop(name, None):
            child.poll()
        self._output(name).unlink(missing_ok=True)
        self._path(name).unlink(missing_ok=True)
        self._terminated_at.pop(name, None)

    def _free_gpus(self, spec: ClusterSpec) -> list[str]:
        """Those with room for the spec's share, the fullest first so that whole ones stay free."""
        taken = dict.fromkeys(self._config.gpus or (), 0.0)
        for record in self._all():
            taken |= {gpu: taken[gpu] + record.gpu_share for gpu in record.gpus if gpu in taken}
        return sorted((gpu for gpu in taken if round(taken[gpu] + _gpu_share(spec), 3) <= 1), key=lambda g: -taken[g])

    def _last_words(self, name: str) -> str:
        lines = self._output(name).read_text(errors="replace").strip().splitlines()
        return lines[-1][:500] if lines else "it printed nothing"

    def _path(self, name: str) -> Path:
        return self._records / f"{name}.json"

    def _output(self, name: str) -> Path:
        return self._records / f"{name}.log"

    def _all(self) -> list[_Record]:
        return [record for path in self._records.glob("*.json") if (record := self._read(path.stem))]

    def _read(self, name: str) -> _Record | None:
        try:
            return _Record(**json.loads(self._path(name).read_bytes()))
        except (FileNotFoundError, ValueError):  # Only a power cut leaves one empty, and that ended its cluster.
            return None

    def _write(self, name: str, record: _Record) -> None:
        self._records.mkdir(parents=True, exist_ok=True)
        draft = self._path(name).with_suffix(".new")
        draft.write_text(json.dumps(asdict(record)))
        draft.replace(self._path(name))


async def _in_order(action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run it off the event loop, after all that was asked for earlier."""
    try:
        return await asyncio.get_running_loop().run_in_executor(_RECORDS_THREAD, action, *arguments)
    except OSError as error:
        raise Unavailable(f"the gateway's machine cannot keep a cluster: {error}") from error


def _gpu_count(spec: ClusterSpec) -> int:
    return math.ceil(spec.largest().get("gpu", 0))


def _gpu_share(spec: ClusterSpec) -> float:
    return min(spec.largest().get("gpu", 0), 1)
