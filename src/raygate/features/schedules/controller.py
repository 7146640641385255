"""Fires schedules when their time has come."""

import time

from raygate.controllers.runtime.loops import RETRY_PAUSE, log_errors, note_progress, repeat
from raygate.features.schedules import store, ticks
from raygate.services.gateway import Gateway
from raygate.store.db.database import Tx

_RESYNC_INTERVAL = 10.0


async def run(gateway: Gateway) -> None:
    async def fire_due() -> float:
        began = time.time()
        for project, name in await gateway.db.read(store.due, began):
            with log_errors(f"schedule {name} of project {project}"):
                await ticks.fire(gateway, project, name)
            note_progress()
        return await gateway.db.read(_pause, began)

    await repeat(gateway, "schedules", fire_due, store.TOPIC, every=_RESYNC_INTERVAL, vital=True)


def _pause(tx: Tx, began: float) -> float:
    """Return the seconds until the next pass. A schedule that was due when this one began, and still is, must wait."""
    longest = RETRY_PAUSE if store.any_waiting(tx) else _RESYNC_INTERVAL
    if (earliest := store.earliest(tx)) is None:
        return longest
    return RETRY_PAUSE if earliest <= began else min(max(earliest - time.time(), 0), longest)
