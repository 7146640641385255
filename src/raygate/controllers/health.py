"""Checking whether back ends can take jobs, and recording the outages that admission passes over."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from raygate.controllers.loops import surviving
from raygate.domain.clusters import ClusterSpec
from raygate.domain.errors import RaygateError
from raygate.services.gateway import Gateway
from raygate.store import outages

log = logging.getLogger(__name__)

_UNWELL_INTERVAL = 2.0
_WELL_INTERVAL = 15.0
_FORGET_AFTER = 120.0


class Health:
    """A site is checked while jobs wait for it, and whenever one of its clusters meets a fault."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._began = time.monotonic()
        self._reasons: dict[str, str] = {}
        self._checked_at: dict[str, float] = {}
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def outage(self, spec: ClusterSpec) -> str | None:
        """Why the last check of its site failed."""
        return self._reasons.get(spec.site)

    async def check(self, spec: ClusterSpec) -> None:
        """Check its site, unless that has just been done."""
        site, db = spec.site, self._gateway.db
        async with self._locks[site]:
            if not self._is_due(site, _UNWELL_INTERVAL):
                return
            reason = await self._fault(spec)
            # In this order, a job that the outage sends back to its queue is never admitted into it again.
            if reason:
                await db.write(outages.record, spec, reason)
                if site not in self._reasons:
                    log.warning("back end %s is unavailable to project %s: %s", spec.backend, spec.project, reason)
                self._reasons[site] = reason
            else:
                self._reasons.pop(site, None)
                if site in await db.read(outages.every):
                    await db.write(outages.remove, site)
                    log.info("back end %s is available to project %s again", spec.backend, spec.project)
            self._checked_at[site] = time.monotonic()

    async def run(self, awaited: Callable[[], Iterable[ClusterSpec]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                with surviving("checking the back ends"):
                    unwell = await self._gateway.db.read(outages.every)
                    for site, spec in {spec.site: spec for spec in awaited()}.items():
                        interval = _UNWELL_INTERVAL if site in unwell else _WELL_INTERVAL
                        if self._is_due(site, interval) and not self._locks[site].locked():
                            tasks.create_task(self._check_apart(spec))
                    await self._forget(unwell)
                await asyncio.sleep(_UNWELL_INTERVAL / 2)

    async def _check_apart(self, spec: ClusterSpec) -> None:
        with surviving(f"checking back end {spec.backend}"):
            await self.check(spec)

    async def _forget(self, sites: Iterable[str]) -> None:
        """Nothing has asked for these of late, so whether they are still unwell is not known."""
        for site in sites:
            if time.monotonic() - self._checked_at.get(site, self._began) > _FORGET_AFTER:
                self._reasons.pop(site, None)
                await self._gateway.db.write(outages.remove, site)

    async def _fault(self, spec: ClusterSpec) -> str | None:
        try:
            await self._gateway.backends.get(spec.backend).check(spec)
        except RaygateError as error:
            return str(error)
        return None

    def _is_due(self, site: str, interval: float) -> bool:
        return site not in self._checked_at or time.monotonic() - self._checked_at[site] >= interval
