"""Reads what an app's replicas print from its cluster, on request. The gateway stores none of it."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from raygate.domain.access.callers import Caller
from raygate.domain.apps.records import latest
from raygate.domain.errors import Conflict, NotFound, Unavailable, unknown
from raygate.domain.masking import Replacer, masks
from raygate.features.apps import service
from raygate.rayclient.client import RayClient
from raygate.rayclient.errors import LogMissing, RayUnreachable
from raygate.services.capacity.cluster_access import observe
from raygate.services.gateway import Gateway

MOST_LINES = 1000
_MOST_REPLICAS = 20
_MOST_BYTES = 2**20
_INTERVAL = 1.0
_SECONDS_PER_READ = 0.05
_RAYS_MARK = re.compile(rb":(task_name|actor_name|job_id):")


class _Replica(NamedTuple):
    label: str
    node: str
    worker: str


class AppLog:
    """A reader of one app's log. Each read returns the lines that have come since the one before."""

    def __init__(self, gateway: Gateway, caller: Caller, name: str) -> None:
        self._gateway = gateway
        self._project = caller.project
        self._name = name
        self._paths: dict[_Replica, list[str]] = {}
        self._seen: dict[tuple[_Replica, str], list[bytes]] = {}
        self._unreached: set[_Replica] = set()
        self._secrets: set[str] = set()

    async def read(self, tail: int, window: int | None = None) -> bytes:
        """Return the new lines of each replica's streams, or the last `tail` lines of a stream's first read.

        `window` is how many lines to fetch of each stream.
        """
        gateway = self._gateway
        found = await gateway.db.read(service.read, self._project)
        own = [version for version in found.versions if version.name == self._name] if found else []
        if not found or not own:
            raise NotFound(unknown("app", self._name, latest(found.versions) if found else ()))
        endpoint = (await observe(gateway, found.cluster)).endpoint if found.cluster else None
        if endpoint is None:
            raise Conflict(f"app {self._name} has no cluster, and so no log; `raygate app status` says why")
        self._secrets.update(value for version in own for value in service.open_version(gateway, version)[1].values())
        replicas = _replicas(found.observed.get(self._name, {}), since=own[0].deployed_at)
        self._seen = {key: lines for key, lines in self._seen.items() if key[0] in replicas}
        async with RayClient(endpoint) as ray:
            return b"".join(await asyncio.gather(*(self._read(ray, each, tail, window or tail) for each in replicas)))

    async def follow(self, first: bytes) -> AsyncGenerator[bytes]:
        """Yield `first` and then the new lines, until the app is removed, also across a change of cluster."""
        yield first
        with contextlib.suppress(NotFound):
            while True:
                await asyncio.sleep(max(_INTERVAL, len(self._seen) * _SECONDS_PER_READ))
                lines = b""
                with contextlib.suppress(Conflict, Unavailable):
                    lines = await self.read(MOST_LINES)
                yield lines

    async def _read(self, ray: RayClient, replica: _Replica, tail: int, window: int) -> bytes:
        new: list[bytes] = []
        try:
            if len(self._paths.get(replica, ())) < 2:
                names = await ray.log_names(replica.node, f"**/worker-{replica.worker}-*")
                self._paths[replica] = sorted((name for name in names if name.endswith((".out", ".err"))), reverse=True)
            for path in self._paths[replica]:
                with contextlib.suppress(LogMissing):
                    new += self._new_lines(
                        replica, path, await ray.log_file(replica.node, path, window, _MOST_BYTES), tail
                    )
        except RayUnreachable:
            if replica not in self._unreached:
                self._unreached.add(replica)
                new.append(b"[raygate] its node has gone, or is not answering")
        return await asyncio.to_thread(self._masked, replica, new)

    def _new_lines(self, replica: _Replica, path: str, data: bytes, tail: int) -> list[bytes]:
        lines = data.split(b"\n")[:-1]  # A line that has not ended may hold half of a secret.
        before, self._seen[replica, path] = self._seen.get((replica, path)), lines
        return lines[max(len(lines) - tail, 0) :] if before is None else after_overlap(before, lines)

    def _masked(self, replica: _Replica, lines: list[bytes]) -> bytes:
        replacer = Replacer(masks(self._secrets))
        masked = (
            replacer.feed(b"".join(line + b"\n" for line in lines if not _RAYS_MARK.match(line))) + replacer.finish()
        )
        return b"".join(f"[{replica.label}] ".encode() + line + b"\n" for line in masked.split(b"\n")[:-1])


def after_overlap(before: list[bytes], now: list[bytes]) -> list[bytes]:
    """Return what is new in a file's last lines. Ray tells no offsets, so the two reads are laid over each other."""
    for start, line in enumerate(before if now else ()):
        if line == now[0] and before[start:] == now[: len(before) - start]:
            return now[len(before) - start :]
    return [b"[raygate] lines are left out here, since they came too fast", *now] if before and now else now


def _replicas(observed: dict[str, Any], since: float) -> list[_Replica]:
    """Return an app's newest replicas. One that ended and began before `since` is left out: its secrets are unknown."""
    found = {
        _Replica(f"{name} {replica['replica_id']}", replica["node_id"], replica["worker_id"]): replica["start_time_s"]
        for name, deployment in observed.get("deployments", {}).items()
        for replica in [*deployment.get("recent_dead_replicas", ()), *deployment["replicas"]]
        if replica.get("worker_id")
        and (replica["state"] not in ("STOPPING", "STOPPED") or replica["start_time_s"] >= since)
    }
    return sorted(found, key=found.__getitem__)[-_MOST_REPLICAS:]
