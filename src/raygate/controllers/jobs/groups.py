"""Moves groups and dependent jobs on, in turns, so that a large group delays no other."""

from functools import partial

from raygate.controllers.runtime.loops import log_errors, note_progress, repeat
from raygate.services.gateway import Gateway
from raygate.services.groups import advancing
from raygate.store.jobs import due_jobs

_RESYNC_INTERVAL = 2.0
_ROUND = 50


async def run(gateway: Gateway) -> None:
    # No rest, which after a long pass would delay a step that is ready.
    step = partial(_drain, gateway)
    await repeat(gateway, "groups", step, due_jobs.TOPIC, every=_RESYNC_INTERVAL, vital=True, rest=0)


async def _drain(gateway: Gateway) -> None:
    """Advance every job that is due. One that fails is left for the next pass."""
    failing: set[int] = set()
    while due := await gateway.db.read(due_jobs.first, _ROUND, failing):
        for seq in due:
            failing.add(seq)
            with log_errors(f"moving job number {seq} on"):
                await gateway.db.write(advancing.advance, gateway, seq)
                failing.remove(seq)
            note_progress(well=not failing)
