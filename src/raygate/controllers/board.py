"""What one cluster says of its jobs, asked so that the cost per cluster stays flat however many it runs."""

import asyncio
import contextlib
import math
import random
import time
from typing import Any, ClassVar, NamedTuple

from raygate.controllers.pacing import Pace
from raygate.domain.clusters import ClusterSpec
from raygate.domain.model import canonical_resource
from raygate.domain.quantities import Resources, format_resources, lacking
from raygate.rayclient.client import RayClient, RayJob
from raygate.rayclient.errors import RayUnreachable

_QUICKEST = 0.05
_SLOWEST = 1.5
_QUICK_LOOKS_PER_SECOND = 100  # On all clusters together.
_LISTED_PER_LOOK = 20  # Ray's list holds other people's jobs and ended ones, so it pays only while it is short.
_LISTING_SECONDS = 120
# A read of a log costs Ray's dashboard about 6 ms.
_FOLLOWED_READS_PER_SECOND = 50
_OTHER_READS_PER_SECOND = 10
_DEMAND_INTERVAL = 10.0
_REST_PER_LISTING = 5  # So that a busy gateway, or a busy cluster, is asked for less.
_LONGEST_REST = 10.0


class Pause(NamedTuple):
    seconds: float
    in_step: bool = False
    """It ends together with those of the cluster's other jobs."""


class JobBoard:
    _booked_until: ClassVar[float] = 0.0

    def __init__(self, ray: RayClient, spec: ClusterSpec) -> None:
        self.ray = ray
        self.followed_logs = Pace(_FOLLOWED_READS_PER_SECOND)
        self.other_logs = Pace(_OTHER_READS_PER_SECOND)
        self._spec = spec
        self._phase = random.uniform(0, _SLOWEST)
        self._listing: dict[str, RayJob] = {}
        self._listed = math.inf
        """How many jobs Ray's list has, if that is known."""
        self._listing_good_until = 0.0
        self._listing_lock = asyncio.Lock()
        self._unmet: dict[str, Resources] = {}
        self._unmet_at = time.monotonic()

    def pause(self, age: float, jobs: int) -> Pause:
        """Young jobs are looked at often, unless there are too many. The others wake together, to share one listing."""
        now = time.monotonic()
        seconds = max(age / 20, _QUICKEST * jobs, JobBoard._booked_until - now)
        if seconds >= _SLOWEST:
            return Pause(_SLOWEST - (now + self._phase) % _SLOWEST, in_step=True)
        JobBoard._booked_until = max(JobBoard._booked_until, now) + 1 / _QUICK_LOOKS_PER_SECOND
        return Pause(seconds)

    async def look(self, submission_id: str, jobs: int, in_step: bool) -> RayJob | None:
        if in_step and jobs > 1 and self._listed <= _LISTED_PER_LOOK * jobs:
            await self._refresh_listing()
            if submission_id in self._listing:
                return self._listing[submission_id]
        return await self.ray.job(submission_id)

    async def list_all(self) -> dict[str, RayJob]:
        listing = await self.ray.jobs(_LISTING_SECONDS)
        self._listed = len(listing)
        return listing

    async def unmet_demand(self, driver_id: str) -> str | None:
        """What that driver's tasks ask for that no node has, or could have after autoscaling."""
        if time.monotonic() - self._unmet_at > _DEMAND_INTERVAL:
            self._unmet_at = time.monotonic()
            # This is only a hint, and the state API differs between Ray's versions.
            with contextlib.suppress(RayUnreachable, KeyError, TypeError):
                self._unmet = await self._find_unmet()
        return format_resources(self._unmet[driver_id]) if driver_id in self._unmet else None

    async def _refresh_listing(self) -> None:
        async with self._listing_lock:
            if (began := time.monotonic()) > self._listing_good_until:
                try:
                    self._listing = await self.ray.jobs()
                    self._listed = len(self._listing)
                except RayUnreachable:
                    self._listing, self._listed = {}, math.inf
                finally:
                    now = time.monotonic()
                    rest = min(_REST_PER_LISTING * (now - began), _LONGEST_REST)
                    self._listing_good_until = now + max(_SLOWEST / 2, rest)

    async def _find_unmet(self) -> dict[str, Resources]:
        tasks = await self.ray.state("tasks", state="PENDING_NODE_ASSIGNMENT")
        groups = await self.ray.state("placement_groups", state="PENDING")
        demands = [(task["job_id"], _named(task["required_resources"])) for task in tasks]
        demands += [(g["creator_job_id"], _named(bundle["unit_resources"])) for g in groups for bundle in g["bundles"]]
        if not demands:
            return {}
        nodes = [_named(node["resources_total"]) for node in await self.ray.state("nodes", state="ALIVE")]
        nodes += self._spec.node_sizes()
        return {driver: demand for driver, demand in demands if all(lacking(demand, node) for node in nodes)}


def _named(resources: dict[str, Any] | None) -> Resources:
    # What a placement group has reserved goes by a name that no node has until the group is placed.
    amounts = (resources or {}).items()
    return {canonical_resource(name): amount for name, amount in amounts if amount and "_group_" not in name}
