"""Stops the jobs whose clients have gone.

No clocks are compared: a client's requests raise its job's heartbeat, and this counts how long that stands still.
Only time in which the client could have been heard counts. So a new leader starts from zero, and so does this one
after a failure of the database.
"""

import time

from raygate.controllers.runtime.loops import repeat
from raygate.services.gateway import Gateway
from raygate.services.jobs.watchers import give_up
from raygate.store.jobs import watchers

_INTERVAL = 0.5
_IDLE_INTERVAL = 10.0
_MOST_PER_PASS = 2 * _INTERVAL  # After a longer gap this process was stalled, and so deaf.


async def run(gateway: Gateway) -> None:
    silences: dict[watchers.Watched, float] = {}
    last_pass = time.monotonic()

    async def step() -> float:
        nonlocal silences, last_pass
        before, silences, now = silences, {}, time.monotonic()
        passed, last_pass = min(now - last_pass, _MOST_PER_PASS), now
        watched = await gateway.db.read(watchers.every)
        counted = {each: before[each] + passed if each in before else 0 for each in watched}
        for each, silence in counted.items():
            if each.ended_at or silence > each.timeout:
                await gateway.db.write(give_up, each)
        silences = counted
        return _INTERVAL if silences or before else _IDLE_INTERVAL

    await repeat(gateway, "unwatched", step, watchers.TOPIC, every=_INTERVAL, rest=_INTERVAL)
