"""Moves groups and held jobs on, in turns, so that a large one holds up no other."""

from raygate.controllers.loops import surviving
from raygate.services.gateway import Gateway
from raygate.services.progress import Passes
from raygate.services.workflows import advancing
from raygate.store import due_jobs

_RESYNC_INTERVAL = 2.0
_ROUND = 50


async def run(gateway: Gateway) -> None:
    # Not `repeat`, whose rest after a long pass would delay a step that is ready.
    with (
        gateway.db.signals.listen(due_jobs.TOPIC) as alarm,
        gateway.progress.watch("groups", _RESYNC_INTERVAL, vital=True) as passes,
    ):
        while True:
            well = False
            with surviving("looking for groups to move on"):
                well = await _drain(gateway, passes)
            passes.ended(well=well)
            await alarm.wait(_RESYNC_INTERVAL)


async def _drain(gateway: Gateway, passes: Passes) -> bool:
    """Returns whether all that was due has moved on."""
    failing: set[int] = set()
    while due := await gateway.db.read(due_jobs.first, _ROUND, failing):
        for seq in due:
            failing.add(seq)
            with surviving(f"moving job number {seq} on"):
                await gateway.db.write(advancing.advance, gateway, seq)
                failing.remove(seq)
            passes.ended(well=not failing)
    return not failing
