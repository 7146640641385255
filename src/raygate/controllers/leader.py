"""Becoming the leader, and running the controllers for as long as that lasts."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

from raygate.controllers import apps, sampler
from raygate.controllers.admission import Admitter
from raygate.controllers.builds import Builds
from raygate.controllers.fleet import Fleet
from raygate.controllers.health import Health
from raygate.controllers.janitor import Janitor
from raygate.controllers.loops import repeat, surviving
from raygate.domain.errors import Unavailable
from raygate.services.gateway import Gateway
from raygate.store import lease, signals
from raygate.store.database import Deposed

log = logging.getLogger(__name__)

LEASE_SECONDS = 8.0
_CHECKS_PER_LEASE = 8


async def lead(gateway: Gateway) -> None:
    while True:
        term = await _next_term(gateway)
        log.info("leading, in term %d", term)
        leader = replace(gateway, db=gateway.db.fenced(term))
        try:
            await _control(leader)
        except* Deposed:
            log.warning("another replica has taken over")
        finally:
            if gateway.db.shared:
                with contextlib.suppress(Deposed, Unavailable):
                    await leader.db.for_lease().write(lease.release)


async def _next_term(gateway: Gateway) -> int:
    seen, since = None, time.monotonic()
    while True:
        with surviving("reading the lease"):
            current = await gateway.db.read(lease.current)
            if current != seen:
                seen, since = current, time.monotonic()
            # A SQLite file has one server, which its lock ensures.
            vacant = not gateway.db.shared or current.heartbeat is None or time.monotonic() - since > LEASE_SECONDS
            if vacant and (term := await gateway.db.for_lease().write(lease.take_over, current)):
                return term
        await asyncio.sleep(LEASE_SECONDS / _CHECKS_PER_LEASE)


async def _control(gateway: Gateway) -> None:
    async with asyncio.TaskGroup() as tasks:
        janitor, admitter, health = Janitor(gateway), Admitter(gateway), Health(gateway)
        tasks.create_task(admitter.run())
        tasks.create_task(health.run(admitter.awaited))
        tasks.create_task(repeat(gateway, "dispatch", Fleet(gateway, health, tasks).step, signals.DISPATCH, every=2))
        tasks.create_task(repeat(gateway, "clean-up", janitor.clean_store, signals.CLEANUP, every=60))
        tasks.create_task(repeat(gateway, "sweep", janitor.sweep_backends, signals.CLEANUP, every=60))
        tasks.create_task(Builds(gateway, tasks).run())
        tasks.create_task(apps.run(gateway))
        tasks.create_task(sampler.run(gateway))
        while gateway.db.shared:
            await asyncio.sleep(LEASE_SECONDS / _CHECKS_PER_LEASE)
            with surviving("renewing the lease"):
                await gateway.db.for_lease().write(lease.renew)
