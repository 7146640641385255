"""Asks one cluster for the state of its jobs, at a cost that stays flat however many it runs."""

import asyncio
import math
import random
import time
from typing import NamedTuple

from raygate.controllers.runtime.pacing import Pace, ReplicaPaces
from raygate.rayclient.client import RayClient, RayJob
from raygate.rayclient.errors import RayUnreachable

_QUICKEST = 0.05
_QUICKEST_ALONE = 0.01  # For a command that has just begun. Looking so often while Ray starts it would slow Ray.
STEP = 1.5
"""Seconds between the looks at a cluster's older jobs, which come together."""
_LISTED_PER_LOOK = 20  # Ray's list holds other people's jobs and ended ones, so it pays only while it is short.
_LISTING_SECONDS = 120
_REST_PER_LISTING = 5  # So that a busy gateway, or a busy cluster, is asked for less.
_LONGEST_REST = 10.0
# A read of a log costs Ray's dashboard about 6 ms.
_FOLLOWED_READS_PER_SECOND = 50
_OTHER_READS_PER_SECOND = 10


class Pause(NamedTuple):
    """How long an attempt waits before its next look."""

    seconds: float
    in_step: bool = False
    """The wait ends together with those of the cluster's other jobs."""


class JobPoller:
    """Times the looks at one cluster's jobs, and serves many of them from one list."""

    def __init__(self, ray: RayClient, paces: ReplicaPaces) -> None:
        self.ray = ray
        self.followed_logs = (Pace(_FOLLOWED_READS_PER_SECOND), paces.followed_logs)
        self.other_logs = (Pace(_OTHER_READS_PER_SECOND), paces.unfollowed_logs)
        self._quick_looks = paces.quick_looks
        self._phase = random.uniform(0, STEP)
        self._listing: dict[str, RayJob] = {}
        self._listed = math.inf
        """How many jobs Ray's list has, if that is known."""
        self._listing_good_until = 0.0
        self._listing_lock = asyncio.Lock()

    def pause(self, age: float, jobs: int, started: bool) -> Pause:
        """Return the wait before the next look at a job that last changed `age` seconds ago.

        Young jobs are looked at often, unless there are too many. The others wake together, to share one listing.
        """
        now = time.monotonic()
        least = _QUICKEST_ALONE if started and jobs == 1 else _QUICKEST * jobs
        seconds = max(age / 20, least, self._quick_looks.backlog(now))
        if seconds >= STEP:
            return Pause(self.until_step(), in_step=True)
        self._quick_looks.book(now)
        return Pause(seconds)

    def until_step(self) -> float:
        """Return the seconds until the jobs that are looked at together are next due."""
        return STEP - (time.monotonic() + self._phase) % STEP

    def listing_pays(self, jobs: int) -> bool:
        """Return whether fetching Ray's list is cheaper than asking for each of so many jobs."""
        return jobs > 1 and self._listed <= _LISTED_PER_LOOK * jobs

    async def listing(self, jobs: int) -> dict[str, RayJob]:
        """Return a recent list of Ray's jobs. It is empty if Ray gave none, or if asking for each job is cheaper."""
        if not self.listing_pays(jobs):
            return {}
        await self._refresh_listing()
        return self._listing

    async def look(self, submission_id: str, jobs: int, in_step: bool) -> RayJob | None:
        """Return Ray's record of a job, or None if Ray has none. A look `in_step` may use the shared list."""
        listed = (await self.listing(jobs)).get(submission_id) if in_step else None
        seen = listed or await self.ray.job(submission_id)
        return seen and seen.without_env()

    async def list_all(self) -> dict[str, RayJob]:
        """Fetch all of Ray's jobs now, with a long timeout."""
        listing = await self.ray.jobs(_LISTING_SECONDS)
        self._listed = len(listing)
        return listing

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
                    self._listing_good_until = now + max(STEP / 2, rest)
