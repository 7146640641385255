"""Queues: their use against quota, and holding them."""

from collections import Counter

from raygate.domain.callers import Caller
from raygate.domain.errors import NotFound, unknown
from raygate.domain.placement import find_project
from raygate.domain.states import QueueMode, Role
from raygate.domain.views import QueueInfo
from raygate.scheduler.quota import quota_use
from raygate.services import snapshots
from raygate.services.gateway import Gateway
from raygate.store import audit, waiting
from raygate.store.database import Tx


def describe(tx: Tx, gateway: Gateway) -> list[QueueInfo]:
    queues = gateway.config.queues
    running = snapshots.running(tx)
    use, modes, waiting_counts = quota_use(queues, running), waiting.modes(tx), waiting.count_by_queue(tx)
    running_counts = Counter(attempt.queue for attempt in running)
    return [
        QueueInfo(
            name=name,
            cohort=queue.cohort,
            mode=modes.get(name, QueueMode.OPEN),
            waiting=waiting_counts.get(name, 0),
            running=running_counts[name],
            quota=use[name],
        )
        for name, queue in queues.items()
    ]


async def every(gateway: Gateway, caller: Caller) -> list[QueueInfo]:
    """Those of the caller's project, or all for an operator."""
    own = find_project(gateway.config, caller.project).queues
    queues = await gateway.db.read(describe, gateway)
    return [queue for queue in queues if queue.name in own or caller.role is Role.OPERATOR]


async def set_mode(gateway: Gateway, caller: Caller, name: str, mode: QueueMode) -> QueueInfo:
    caller.require(Role.OPERATOR, "hold, drain or resume a queue")

    def store(tx: Tx) -> QueueInfo:
        waiting.set_mode(tx, name, mode)
        audit.record(tx, caller, f"queue.{mode}", name)
        queues = {queue.name: queue for queue in describe(tx, gateway)}
        if name not in queues:
            raise NotFound(unknown("queue", name, queues))
        return queues[name]

    return await gateway.db.write(store)
