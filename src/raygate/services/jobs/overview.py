"""How many jobs are under way, and which are next."""

from raygate.domain.callers import Caller
from raygate.domain.states import JobState, Role
from raygate.domain.views import JobInfo, QueueInfo
from raygate.services.gateway import Gateway
from raygate.services.jobs import jobs
from raygate.store import overview
from raygate.store.database import Tx


async def count_unended(gateway: Gateway, caller: Caller, all_projects: bool) -> dict[JobState, int]:
    project = caller.scope(all_projects)
    return await gateway.db.read(overview.count_unended, [project] if project else list(gateway.config.projects))


async def first_waiting(
    gateway: Gateway, caller: Caller, queues: list[QueueInfo], limit: int
) -> dict[str, list[JobInfo]]:
    """Return the first waiting jobs of each queue. Only an operator sees those of other projects."""
    project = caller.scope(all_projects=caller.role is Role.OPERATOR)

    def read(tx: Tx, queue: QueueInfo) -> list[JobInfo]:
        found = overview.first_waiting(tx, queue.name, project, limit) if queue.waiting else []
        return [view.info for view in jobs.describe(tx, gateway, caller, found)]

    return await gateway.db.read(lambda tx: {queue.name: read(tx, queue) for queue in queues})
