"""Checks whether back ends can take jobs, and records their outages so that admission avoids them."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from raygate.controllers.runtime.loops import log_errors, repeat
from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.errors import RaygateError
from raygate.domain.events import Subject
from raygate.services.gateway import Gateway
from raygate.store.capacity import outages
from raygate.store.db.database import Tx
from raygate.store.jobs import events

_UNWELL_INTERVAL = 2.0
_WELL_INTERVAL = 15.0
_FORGET_AFTER = 120.0


class Health:
    """Checks each site (see `ClusterSpec.site`) while jobs wait for it, and when one of its clusters meets a fault."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._reasons: dict[str, str | None] = {}
        self._checked_at: dict[str, float] = {}
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check(self, spec: ClusterSpec) -> str | None:
        """Check a cluster's site, unless that has just been done. Return why it cannot take jobs, or None if it can."""
        site, db = spec.site, self._gateway.db
        async with self._locks[site]:
            if self._is_due(site, _UNWELL_INTERVAL):
                reason, recorded = await self._fault(spec), (await db.read(outages.every)).get(site)
                if reason and not (recorded and recorded.reason == reason):
                    await db.write(_record_outage, spec, reason)
                elif recorded and not reason:
                    await db.write(_end_outage, spec)
                self._reasons[site], self._checked_at[site] = reason, time.monotonic()
            return self._reasons[site]

    async def run(self, awaited: Callable[[], Iterable[ClusterSpec]]) -> None:
        """Keep checking the sites of the clusters that `awaited` returns, and forget outages that no job waits on."""
        unasked: dict[str, float] = {}

        async def step() -> float:
            nonlocal unasked
            unwell = await self._gateway.db.read(outages.every)
            wanted = {spec.site: spec for spec in awaited()}
            for site, spec in wanted.items():
                interval = _UNWELL_INTERVAL if site in unwell else _WELL_INTERVAL
                if self._is_due(site, interval) and not self._locks[site].locked():
                    tasks.create_task(self._check_apart(spec))
            unasked = {site: unasked.get(site, time.monotonic()) for site in unwell.keys() - wanted.keys()}
            # No job waits for these, so nothing would tell when they mend.
            for site in (site for site, since in unasked.items() if time.monotonic() - since > _FORGET_AFTER):
                await self._gateway.db.write(outages.remove, site)
            return _UNWELL_INTERVAL / 2 if unwell else _UNWELL_INTERVAL

        async with asyncio.TaskGroup() as tasks:
            await repeat(self._gateway, "checking the back ends", step, every=_UNWELL_INTERVAL)

    async def _check_apart(self, spec: ClusterSpec) -> None:
        """Check a site in a task of its own, and log any error."""
        with log_errors(f"checking back end {spec.backend}"):
            await self.check(spec)

    async def _fault(self, spec: ClusterSpec) -> str | None:
        """Return the reason for which the back end fails its check, or None if it passes."""
        try:
            await self._gateway.backends.get(spec.backend).check(spec)
        except RaygateError as error:
            return str(error)
        return None

    def _is_due(self, site: str, interval: float) -> bool:
        return site not in self._checked_at or time.monotonic() - self._checked_at[site] >= interval


def _record_outage(tx: Tx, spec: ClusterSpec, reason: str) -> None:
    outages.record(tx, spec, reason)
    message = f"back end {spec.backend} is unavailable to project {spec.project}: {reason}"
    events.emit(tx, _subject(spec), "unavailable", message)


def _end_outage(tx: Tx, spec: ClusterSpec) -> None:
    outages.remove(tx, spec.site)
    message = f"back end {spec.backend} is available to project {spec.project} again"
    events.emit(tx, _subject(spec), "available", message, level=logging.INFO)


def _subject(spec: ClusterSpec) -> Subject:
    return Subject(project=spec.project, kind="backend", name=spec.backend)
