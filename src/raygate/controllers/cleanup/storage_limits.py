"""Measures what each project with a storage limit keeps, for admission to compare with that limit."""

import asyncio
import time

from raygate.controllers.runtime.loops import log_errors, note_progress, repeat
from raygate.services.gateway import Gateway
from raygate.services.storage import limit, sizes
from raygate.store.db import signals

_INTERVAL = 60.0


async def run(gateway: Gateway) -> None:
    async def measure() -> None:
        began = time.monotonic()
        for project, most in limit.limits(gateway.config).items():
            with log_errors(f"measuring the storage of project {project}"):
                await sizes.measure_jobs(gateway, project)
                await sizes.store_total(gateway, project, most)
            note_progress()
        # Walking folders is slow, so it gets at most a fifth of the time.
        await asyncio.sleep(4 * (time.monotonic() - began))

    # A clean-up follows each removal, and each change of the configuration.
    await repeat(gateway, "measuring storage", measure, signals.CLEANUP, every=_INTERVAL, rest=1.0)
