"""Reconciles one cluster: starts it, probes it, and deletes it when it is idle or lost."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from raygate.backends.base import Backend, ClusterStatus, Phase
from raygate.controllers.admission import warm_clusters
from raygate.controllers.admission.health import Health
from raygate.controllers.attempts.diagnostics import Diagnostics
from raygate.controllers.clusters import strays
from raygate.controllers.clusters.poller import JobPoller
from raygate.controllers.runtime.loops import RETRY_PAUSE, log_errors
from raygate.controllers.runtime.pacing import ReplicaPaces
from raygate.domain.capacity.clusters import UNCLAIMED, Cluster
from raygate.domain.config import Profile
from raygate.domain.errors import Invalid, RaygateError
from raygate.domain.quantities import format_duration
from raygate.domain.states import Cause, ClusterState
from raygate.rayclient.client import RayClient
from raygate.rayclient.errors import RayUnauthorized, RayUnreachable
from raygate.services import metrics
from raygate.services.gateway import Gateway
from raygate.store.capacity import clusters
from raygate.store.db import signals
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts, jobs

log = logging.getLogger(__name__)

_CHANGING_INTERVAL = 0.1
_STEADY_INTERVAL = 2.0
_PROBE_INTERVAL = 15.0  # An attempt that gets no answer has its cluster probed at once.
_ROOM_INTERVAL = 2.0
PIN_PATIENCE = 60.0


class ClusterReconciler:
    def __init__(
        self, gateway: Gateway, health: Health, paces: ReplicaPaces, cluster: Cluster, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when anything that its attempts depend on has changed."""
        self.cluster = cluster
        self.name = cluster.name
        self.status = ClusterStatus(phase=Phase.STARTING)
        """What its back end last said."""
        self.poller: JobPoller | None = None
        """Set once Ray has answered, and for as long as the cluster is not being deleted."""
        self.diagnostics: Diagnostics | None = None
        self.owned = True
        """Deleting it ends its jobs."""
        self.gone = False
        """It has been deleted."""
        self.outage_at = 0.0
        """When its back end was last found unable to take jobs; 0 once it has mended."""
        self.held_until = time.time()
        """The last time that its platform may have been holding it back, or was at fault."""
        self.jobs = 0
        self.job_left_at = 0.0
        """When an attempt on it last ended."""
        self._gateway = gateway
        self._health = health
        self._paces = paces
        self._on_change = on_change
        self._looking = asyncio.Lock()
        self._ray: RayClient | None = None
        self._answered_at = self._probed_at = self._asked_room_at = 0.0
        self._silent_since: float | None = None
        self._faulted_at = -math.inf
        self._began_at = time.monotonic()
        self._reported_trouble = False

    @property
    def profile(self) -> Profile:
        return self._gateway.config.profiles.get(self.cluster.spec.profile) or Profile()

    @property
    def has_one_job(self) -> bool:
        """On an attached cluster, others' jobs may be running too."""
        return self.owned and self.jobs == 1

    async def run(self) -> None:
        """Reconcile the cluster until its row has gone."""
        with self._gateway.db.signals.listen(signals.cluster_topic(self.name)) as alarm:
            changed = False
            while True:
                pause, began = RETRY_PAUSE, time.monotonic()
                with log_errors(f"cluster {self.name}"):
                    if await self._step(reread=changed):
                        return
                    steady = self.cluster.state is ClusterState.READY or self.status.phase is Phase.QUEUED
                    steady |= self.cluster.idle_since is not None
                    slow = (steady and not self._deleting) or self._faulted_at >= began
                    pause = _STEADY_INTERVAL if slow else _CHANGING_INTERVAL
                changed = await alarm.wait(pause)

    async def close(self) -> None:
        if self._ray:
            await self._ray.close()

    async def record(self, **wanted: Any) -> None:
        """Store what differs, unless the cluster is being deleted."""
        changes = {name: value for name, value in wanted.items() if getattr(self.cluster, name) != value}
        if changes and (stored := await self._gateway.db.write(_change_unless_deleting, self.name, changes)):
            self._set(stored)

    async def verify(self) -> bool:
        """Look at the cluster now. True if it is still the same Ray that took our jobs."""
        asked_at = time.monotonic()
        async with self._looking:
            if self.cluster.spec.user == UNCLAIMED:  # A job has claimed it, and its back end must know whose it is.
                stored = await self._gateway.db.read(clusters.get, self.name)
                self._set(stored or self.cluster)
                self._probed_at = 0
            # One probe serves all who waited for it, so that a hung cluster costs them one timeout together.
            if self._probed_at < asked_at and not self._deleting:
                await self._look(probe=True)
            return self._answered_at >= asked_at and not self._deleting

    @property
    def _deleting(self) -> bool:
        return self.cluster.state is ClusterState.DELETING

    @property
    def _backend(self) -> Backend:
        return self._gateway.backends.get(self.cluster.spec.backend)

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
            await self._look(probe=time.monotonic() - self._answered_at > _PROBE_INTERVAL)
            return False

    async def _is_within_reach(self) -> bool:
        """Pins a new cluster. A back end that points elsewhere would find an old one absent, and its jobs lost."""
        self.owned, here, pinned = self._backend.owns_clusters, await self._backend.location(), self.cluster.location
        if pinned is None and await self._may_be_another_replicas():
            self._note_fault()
            return False
        if pinned is None or pinned == here:
            await self.record(location=here, misplaced=None)
            return True
        reason = (
            f"it is at {pinned}, which no replica reaches through back end {self.cluster.spec.backend}; "
            f"bring that back, or give the cluster up with `raygate cluster rm --force {self.name}`"
        )
        self.outage_at = time.time()
        self._note_fault()
        if not self.cluster.misplaced and (stored := await self._gateway.db.write(_misplace, self.name, reason)):
            self._set(stored)
        self.poller = None
        return False

    async def _may_be_another_replicas(self) -> bool:
        """After an upgrade or a restore no cluster is pinned, and each replica's sweep pins those that it finds."""
        in_doubt = self._gateway.db.shared and self.owned and self.cluster.ready_at is not None
        in_time = time.monotonic() - self._began_at < PIN_PATIENCE
        return in_doubt and in_time and self.name not in await self._backend.names()

    def _unwanted(self) -> str | None:
        cluster = self.cluster
        if cluster.idle_since is None:
            return None
        is_kept = partial(warm_clusters.is_kept_warm, self._gateway.config, cluster.spec)
        if cluster.state is ClusterState.STARTING:
            in_time = time.time() - cluster.created_at < self.profile.start_timeout
            return None if in_time and is_kept() else "no job waits for it any more"
        is_due = time.time() - cluster.idle_since >= cluster.spec.idle_timeout
        return "it was idle" if is_due and not is_kept() else None

    async def _look(self, probe: bool) -> None:
        cluster, starting = self.cluster, self.cluster.state is ClusterState.STARTING
        failure = Cause.CLUSTER_START if starting else Cause.CLUSTER_LOST
        try:
            if not await self._is_within_reach():
                return
            token = self._gateway.vault.open(cluster.sealed)
            seen = await self._backend.observe(cluster.name, cluster.spec, token)
            if seen.phase is Phase.ABSENT and starting:
                await self._backend.ensure(cluster.name, cluster.spec, token)
                self.outage_at = 0
                return
        except RaygateError as error:
            if starting and isinstance(error, Invalid):
                await self._release(str(error), failure)
            else:
                self._silent_since = None
                await self._blame_platform(str(error))
            return
        if news := [words for name, words in seen.lost_workers.items() if name not in self.status.lost_workers]:
            await self._gateway.db.write(_tell_jobs, self.name, news)
        self.status = seen
        if seen.phase in (Phase.FAILED, Phase.ABSENT):
            await self._release(seen.reason or "it no longer exists", seen.cause or failure)
            return
        if seen.phase is Phase.QUEUED or seen.awaits_platform:
            self.held_until = time.time()
        is_awaited = cluster.idle_since is None
        if seen.wants_room and is_awaited and time.monotonic() - self._asked_room_at > _ROOM_INTERVAL:
            self._asked_room_at = time.monotonic()
            await self._gateway.db.write(_make_room, self.cluster)
        await self.record(nodes=seen.nodes)
        if seen.phase is not Phase.UP:
            self.outage_at = 0
            await self._note_silence(seen.reason)
            return
        in_doubt = starting or self._silent_since or cluster.reason != seen.reason
        if probe or in_doubt or not self._ray or self._ray.endpoint != seen.endpoint:
            await self._probe(seen)

    async def _probe(self, seen: ClusterStatus) -> None:
        assert seen.endpoint
        if self._ray is None or self._ray.endpoint != seen.endpoint:
            previous, self._ray = self._ray, RayClient(seen.endpoint)
            self.poller = None
            if previous:
                await previous.close()
        starting = self.cluster.state is ClusterState.STARTING
        asked_at = self._probed_at = time.monotonic()
        try:
            session, version = await self._ray.session(), await self._ray.version()
            if self.cluster.ray_version is None:
                await self.record(checks_tokens=await self._ray.checks_tokens())
            attaching = starting and not self.owned
            in_the_way = attaching and await strays.reason_to_wait(self._gateway, self.cluster, self._ray)
        except RayUnreachable as error:
            await self._probe_failed(error)
            return
        if starting and version.refusal:
            refuse = partial(self._release, cause=Cause.CLUSTER_START) if self.owned else self._blame_platform
            await refuse(version.refusal)
            return
        if in_the_way:
            self.held_until = time.time()
            await self.record(reason=in_the_way)
            return
        if starting:
            await self.record(state=ClusterState.READY, session=session, ready_at=time.time(), reason=seen.reason)
            metrics.cluster_ready(self.cluster)
        elif session != self.cluster.session:
            await self._release("its head was replaced", Cause.CLUSTER_LOST)
            return
        await self.record(reason=seen.reason, ray_version=str(version))
        self._answered_at, self._silent_since, self.outage_at = asked_at, None, 0
        if self.poller is None and not self._deleting:
            self.poller = JobPoller(self._ray, self._paces)
            self.diagnostics = Diagnostics(self._ray, self.cluster.spec, unused=starting and self.owned)
            self._on_change()

    async def _probe_failed(self, error: RayUnreachable) -> None:
        reason = "; ".join(filter(None, (self.status.reason, f"Ray is not answering: {error}")))
        if isinstance(error, RayUnauthorized):
            # It is there and its jobs go on, so it is not given up for lost.
            self._silent_since = None
            await self._blame_platform(reason)
            return
        if not self.owned or self.cluster.state is ClusterState.READY:
            await self._blame_platform(reason)
        await self._note_silence(reason)

    async def _blame_platform(self, reason: str) -> None:
        """Its jobs' start timeouts stand still. If the back end fails its check too, they go back to their queues."""
        self.held_until = asked_at = time.time()
        await self.record(reason=reason)
        self.outage_at = asked_at if await self._health.check(self.cluster.spec) else 0
        self._note_fault()

    def _note_fault(self) -> None:
        """The time until now is not held against its jobs, and the next look can wait."""
        self.held_until, self._faulted_at = time.time(), time.monotonic()

    async def _note_silence(self, reason: str) -> None:
        """While it starts, its jobs' start timeouts bound the wait."""
        await self.record(reason=reason)
        self._silent_since = self._silent_since or time.monotonic()
        patience = self._gateway.backends.settings(self.cluster.spec.backend).lost_after
        if self.cluster.state is ClusterState.READY and time.monotonic() - self._silent_since > patience:
            await self._release(f"it was silent for {format_duration(patience)}: {reason}", Cause.CLUSTER_LOST)

    async def _release(self, reason: str, cause: Cause | None = None) -> None:
        if stored := await self._gateway.db.write(clusters.release, self.cluster.name, reason, cause):
            self._set(stored)
        if self._deleting:
            log.info("deleting cluster %s: %s", self.cluster.name, self.cluster.reason)

    async def _delete(self) -> bool:
        if not self.gone:
            try:
                self.gone = await self._is_within_reach() and await self._backend.delete(self.name, self.cluster.spec)
            except Exception as error:
                if not self._reported_trouble:
                    await self._gateway.db.write(_report_trouble, self.cluster.name, str(error))
                    self._reported_trouble = True
                raise
            if self.gone:
                self._on_change()
        return self.gone and not self.jobs and await self._gateway.db.write(_remove_if_unused, self.cluster.name)

    def _set(self, cluster: Cluster) -> None:
        changed = (cluster.state, cluster.reason) != (self.cluster.state, self.cluster.reason)
        self.cluster = cluster
        if self._deleting:
            self.poller = None
        if changed:
            self._on_change()


def _change_unless_deleting(tx: Tx, name: str, changes: dict[str, Any]) -> Cluster | None:
    cluster = clusters.lock(tx, name)
    return (
        clusters.change(tx, cluster, **changes) if cluster and cluster.state is not ClusterState.DELETING else cluster
    )


def _misplace(tx: Tx, name: str, reason: str) -> Cluster | None:
    cluster = clusters.lock(tx, name)
    return cluster and clusters.change(tx, cluster, misplaced=True, reason=reason)


def _remove_if_unused(tx: Tx, name: str) -> bool:
    if attempts.any_on_cluster(tx, name):
        return False
    clusters.remove(tx, name)
    return True


def _make_room(tx: Tx, wanting: Cluster) -> None:
    """Release one idle cluster at a time, the likeliest to help first."""
    others = clusters.every(tx, wanting.spec.backend)
    idle = [other for other in others if other.idle_since is not None and other.location == wanting.location]
    if idle and not any(other.state is ClusterState.DELETING for other in idle):
        chosen = min(
            idle, key=lambda other: (other.spec.flavor != wanting.spec.flavor, other.spec.shared, other.idle_since)
        )
        clusters.release(tx, chosen.name, "a waiting job needs its room")


def _tell_jobs(tx: Tx, name: str, notes: list[str]) -> None:
    for seq in sorted(attempts.told_to_end(tx, name)):
        for note in notes:
            jobs.add_note(tx, seq, note)


def _report_trouble(tx: Tx, name: str, error: str) -> None:
    if job := jobs.last_on_cluster(tx, name):
        jobs.add_note(tx, job.seq, f"cleaning up cluster {name} failed, and will be tried again: {error}")
