"""Queues and clusters."""

from fastapi import Response

from raygate.domain.model import Name, Text
from raygate.domain.states import QueueMode
from raygate.services.capacity import clusters, queue_history, queues
from raygate.services.isolation.costly import costly
from raygate.services.jobs import overview
from raygate.web.charts import charts_of
from raygate.web.context import TheVisit
from raygate.web.edge import page_router

router = page_router()

_WAITING_SHOWN = 5


@router.get("/queues")
@costly
async def list_queues(visit: TheVisit) -> Response:
    """Show the queues, with their charts and their first waiting jobs."""
    found = await queues.every(visit.gateway, visit.caller)
    if not visit.everywhere:
        project = visit.gateway.config.projects.get(visit.caller.project)
        found = [queue for queue in found if project is None or queue.name in project.queues]
    history = await queue_history.last_day(visit.gateway, found)
    return visit.page(
        "queues.html",
        queues=found,
        charts=charts_of(found, history),
        waiting=await overview.first_waiting(visit.gateway, visit.caller, found, _WAITING_SHOWN, visit.everywhere),
    )


@router.post("/queues/{name}/{mode}")
async def set_queue_mode(visit: TheVisit, name: Name, mode: QueueMode) -> Response:
    await queues.set_mode(visit.gateway, visit.caller, name, mode)
    return visit.go_to("/queues")


@router.get("/clusters")
@costly
async def list_clusters(visit: TheVisit) -> Response:
    found = await clusters.every(visit.gateway, visit.caller, all_projects=visit.everywhere)
    return visit.page("clusters.html", clusters=found)


@router.post("/clusters/{name}/remove")
async def remove_cluster(visit: TheVisit, name: Text) -> Response:
    await clusters.release(visit.gateway, visit.caller, name, force=False)
    return visit.go_to("/clusters")
