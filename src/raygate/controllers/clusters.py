"""Sees one cluster through: started, watched, and deleted when it is idle or lost."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import partial
from typing import Any

from raygate.backends.base import Backend, Observation, Phase
from raygate.controllers import ray_jobs
from raygate.controllers.board import JobBoard
from raygate.controllers.health import Health
from raygate.controllers.loops import RETRY_PAUSE, surviving
from raygate.domain.clusters import Cluster
from raygate.domain.errors import Invalid, RaygateError
from raygate.domain.quantities import format_duration
from raygate.domain.states import Cause, ClusterState
from raygate.rayclient.client import RayClient
from raygate.rayclient.errors import RayUnauthorized, RayUnreachable
from raygate.services import lifecycle, metrics
from raygate.services.gateway import Gateway
from raygate.store import attempts, clusters, jobs
from raygate.store.database import Tx
from raygate.store.signals import Alarm

log = logging.getLogger(__name__)

_CHANGING_INTERVAL = 0.1
_STEADY_INTERVAL = 2.0
_GREETING_INTERVAL = 15.0  # An attempt that gets no answer has its cluster greeted at once.
_ROOM_INTERVAL = 2.0


class ClusterKeeper:
    def __init__(self, gateway: Gateway, health: Health, cluster: Cluster) -> None:
        self._gateway = gateway
        self._health = health
        self.cluster = cluster
        self.observation = Observation(phase=Phase.STARTING)
        self.board: JobBoard | None = None
        """Set once Ray has answered, and for as long as the cluster is not being deleted."""
        self.gone = False
        """Nothing can be running on it any more."""
        self.held_until = time.time()
        """The last time that its platform may have been holding it back, or was at fault."""
        self.watchers: set[Alarm] = set()
        """Rung when any of the above changes."""
        self._alarm = Alarm()
        self._looking = asyncio.Lock()
        self._ray: RayClient | None = None
        self._greeted_at = self._tried_at = self._asked_room_at = 0.0
        self._silent_since: float | None = None
        self._at_fault = False
        """The last look met a fault of the platform."""
        self._reported_trouble = False

    def notice(self, state: ClusterState, idle_since: float | None) -> None:
        """Take in what others have stored."""
        if idle_since != self.cluster.idle_since or (state is ClusterState.DELETING and not self._deleting):
            self.cluster = replace(self.cluster, idle_since=idle_since)
            self._alarm.ring()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                sweeping = tasks.create_task(
                    ray_jobs.keep_sweeping(self._gateway, self.cluster.name, lambda: self.board)
                )
                await self._reconcile()
                sweeping.cancel()
        finally:
            if self._ray:
                await self._ray.close()

    @property
    def outage(self) -> str | None:
        """Why its back end cannot take jobs."""
        return self._health.outage(self.cluster.spec)

    @property
    def is_ours(self) -> bool:
        """Deleting it ends its jobs."""
        return self._backend.owns_clusters

    async def verify(self) -> bool:
        """Look at the cluster now. True if it is still the same Ray that took our jobs."""
        asked_at = time.monotonic()
        async with self._looking:
            # One greeting serves all who waited for it, so that a hung cluster costs them one timeout together.
            if self._tried_at < asked_at and not self._deleting:
                await self._look(greet=True)
            return self._greeted_at >= asked_at and not self._deleting

    @property
    def _deleting(self) -> bool:
        return self.cluster.state is ClusterState.DELETING

    @property
    def _backend(self) -> Backend:
        return self._gateway.backends.get(self.cluster.spec.backend)

    async def _reconcile(self) -> None:
        rung = False
        while True:
            pause = RETRY_PAUSE
            with surviving(f"cluster {self.cluster.name}"):
                if await self._step(reread=rung):
                    return
                steady = self.cluster.state is ClusterState.READY or self.observation.phase is Phase.QUEUED
                pause = _STEADY_INTERVAL if (steady or self._at_fault) and not self._deleting else _CHANGING_INTERVAL
            rung = await self._alarm.wait(pause)

    async def _step(self, reread: bool) -> bool:
        async with self._looking:
            if reread:
                stored = await self._gateway.db.read(clusters.get, self.cluster.name)
                if stored is None:
                    return True
                self._set(stored)
            if not self._deleting and (why := self._unwanted()):
                await self._release(why)
            if self._deleting:
                return await self._delete()
            await self._look(greet=time.monotonic() - self._greeted_at > _GREETING_INTERVAL)
            return False

    def _unwanted(self) -> str | None:
        cluster = self.cluster
        if cluster.idle_since is None:
            return None
        if cluster.state is ClusterState.STARTING:
            return "no job waits for it any more"
        return "it was idle" if time.time() - cluster.idle_since >= cluster.spec.idle_timeout else None

    async def _look(self, greet: bool) -> None:
        cluster, starting = self.cluster, self.cluster.state is ClusterState.STARTING
        failure = Cause.CLUSTER_START if starting else Cause.CLUSTER_LOST
        self._at_fault = False
        try:
            token = self._gateway.vault.open(cluster.sealed)
            seen = await self._backend.observe(cluster.name, cluster.spec, token)
            if seen.phase is Phase.ABSENT and starting:
                await self._backend.ensure(cluster.name, cluster.spec, token)
                return
        except RaygateError as error:
            if starting and isinstance(error, Invalid):
                await self._release(str(error), failure)
            else:
                self._silent_since = None
                await self._blame_platform(str(error))
            return
        self.observation = seen
        if seen.phase in (Phase.FAILED, Phase.ABSENT):
            await self._release(seen.reason or "it no longer exists", seen.cause or failure)
            return
        if seen.phase is Phase.QUEUED or seen.awaits_platform:
            self.held_until = time.time()
        if seen.wants_room and time.monotonic() - self._asked_room_at > _ROOM_INTERVAL:
            self._asked_room_at = time.monotonic()
            await self._gateway.db.write(_make_room, cluster)
        await self._record(nodes=seen.nodes)
        if seen.phase is not Phase.UP:
            await self._bear_silence(seen.reason)
            return
        in_doubt = starting or self._silent_since or cluster.reason != seen.reason
        if greet or in_doubt or not self._ray or self._ray.endpoint != seen.endpoint:
            await self._greet(seen)

    async def _greet(self, seen: Observation) -> None:
        assert seen.endpoint
        if self._ray is None or self._ray.endpoint != seen.endpoint:
            previous, self._ray = self._ray, RayClient(seen.endpoint)
            self.board = None
            if previous:
                await previous.close()
        starting = self.cluster.state is ClusterState.STARTING
        asked_at = self._tried_at = time.monotonic()
        try:
            session, version = await self._ray.session(), await self._ray.version()
            if self.cluster.ray_version is None:
                await self._record(checks_tokens=await self._ray.checks_tokens())
            backend = self.cluster.spec.backend
            strays = starting and not self.is_ours and await ray_jobs.stop_given_up(self._gateway, backend, self._ray)
        except RayUnreachable as error:
            await self._greeting_failed(error)
            return
        if starting and version.refusal:
            refuse = partial(self._release, cause=Cause.CLUSTER_START) if self.is_ours else self._blame_platform
            await refuse(version.refusal)
            return
        if strays:
            self.held_until = time.time()
            await self._record(reason="jobs that were given up for lost still run on it, and are being stopped")
            return
        if starting:
            await self._record(state=ClusterState.READY, session=session, ready_at=time.time(), reason=seen.reason)
            metrics.cluster_ready(self.cluster)
        elif session != self.cluster.session:
            await self._release("its head was replaced", Cause.CLUSTER_LOST)
            return
        await self._record(reason=seen.reason, ray_version=str(version))
        self._greeted_at, self._silent_since = asked_at, None
        if self.board is None and not self._deleting:
            self.board = JobBoard(self._ray, self.cluster.spec)
            self._ring_watchers()

    async def _greeting_failed(self, error: RayUnreachable) -> None:
        reason = f"Ray is not answering: {error}"
        if isinstance(error, RayUnauthorized):
            # It is there and its jobs go on, so it is not given up for lost.
            self._silent_since = None
            await self._blame_platform(reason)
            return
        if not self.is_ours or self.cluster.state is ClusterState.READY:
            await self._blame_platform(reason)
        await self._bear_silence(reason)

    async def _blame_platform(self, reason: str) -> None:
        """Its jobs' start timeouts stand still. If the back end fails its check too, they go back to their queues."""
        self._at_fault, self.held_until = True, time.time()
        await self._record(reason=reason)
        await self._health.check(self.cluster.spec)
        self.held_until = time.time()

    async def _bear_silence(self, reason: str) -> None:
        """While it starts, its jobs' start timeouts bound the wait."""
        await self._record(reason=reason)
        self._silent_since = self._silent_since or time.monotonic()
        patience = self._gateway.backends.settings(self.cluster.spec.backend).lost_after
        if self.cluster.state is ClusterState.READY and time.monotonic() - self._silent_since > patience:
            await self._release(f"it was silent for {format_duration(patience)}: {reason}", Cause.CLUSTER_LOST)

    async def _release(self, reason: str, cause: Cause | None = None) -> None:
        if stored := await self._gateway.db.write(lifecycle.release_cluster, self.cluster.name, reason, cause):
            self._set(stored)
        if self._deleting:
            log.info("deleting cluster %s: %s", self.cluster.name, self.cluster.reason)
            self._alarm.ring()

    async def _delete(self) -> bool:
        if not self.gone:
            try:
                self.gone = await self._backend.delete(self.cluster.name)
            except Exception as error:
                if not self._reported_trouble:
                    await self._gateway.db.write(_report_trouble, self.cluster.name, str(error))
                    self._reported_trouble = True
                raise
            self._ring_watchers()
        return self.gone and not self.watchers and await self._gateway.db.write(_remove_if_unused, self.cluster.name)

    async def _record(self, **wanted: Any) -> None:
        changes = {name: value for name, value in wanted.items() if getattr(self.cluster, name) != value}
        if changes and (stored := await self._gateway.db.write(_change_unless_deleting, self.cluster.name, changes)):
            self._set(stored)

    def _set(self, cluster: Cluster) -> None:
        changed = (cluster.state, cluster.reason) != (self.cluster.state, self.cluster.reason)
        self.cluster = cluster
        if self._deleting:
            self.board = None
        if changed:
            self._ring_watchers()

    def _ring_watchers(self) -> None:
        for alarm in self.watchers:
            alarm.ring()


def _change_unless_deleting(tx: Tx, name: str, changes: dict[str, Any]) -> Cluster | None:
    cluster = clusters.lock(tx, name)
    return (
        clusters.change(tx, cluster, **changes) if cluster and cluster.state is not ClusterState.DELETING else cluster
    )


def _remove_if_unused(tx: Tx, name: str) -> bool:
    if attempts.any_on_cluster(tx, name):
        return False
    clusters.remove(tx, name)
    return True


def _make_room(tx: Tx, wanting: Cluster) -> None:
    """Release one idle cluster at a time, the likeliest to help first."""
    others = clusters.every(tx, wanting.spec.backend)
    idle = [other for other in others if other.idle_since is not None]
    if idle and not any(other.state is ClusterState.DELETING for other in idle):
        chosen = min(
            idle, key=lambda other: (other.spec.flavor != wanting.spec.flavor, other.spec.shared, other.idle_since)
        )
        lifecycle.release_cluster(tx, chosen.name, "a waiting job needs its room")


def _report_trouble(tx: Tx, name: str, error: str) -> None:
    if job := jobs.last_on_cluster(tx, name):
        jobs.add_event(tx, job, f"cleaning up cluster {name} failed, and will be tried again: {error}")
