"""Moves groups and held jobs on, in turns, so that a large one holds up no other."""

from raygate.controllers.runtime.loops import log_errors
from raygate.services.gateway import Gateway
from raygate.services.groups import advancing
from raygate.services.loop_health import LoopHealth
from raygate.store.jobs import due_jobs

_RESYNC_INTERVAL = 2.0
_ROUND = 50


async def run(gateway: Gateway) -> None:
    # Not `repeat`, whose rest after a long pass would delay a step that is ready.
    with (
        gateway.db.signals.listen(due_jobs.TOPIC) as alarm,
        gateway.loops.watch("groups", _RESYNC_INTERVAL, vital=True) as passes,
    ):
        while True:
            well = False
            with log_errors("looking for groups to move on"):
                well = await _drain(gateway, passes)
            passes.ended(well=well)
            await alarm.wait(_RESYNC_INTERVAL)


async def _drain(gateway: Gateway, passes: LoopHealth) -> bool:
    """Returns whether all that was due has moved on."""
    failing: set[int] = set()
    while due := await gateway.db.read(due_jobs.first, _ROUND, failing):
        for seq in due:
            failing.add(seq)
            with log_errors(f"moving job number {seq} on"):
                await gateway.db.write(advancing.advance, gateway, seq)
                failing.remove(seq)
            passes.ended(well=not failing)
    return not failing
