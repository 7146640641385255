"""The pages that show schedules, and the history of each."""

from fastapi import Response

from raygate.domain.model import Name, Text
from raygate.features.schedules import service
from raygate.services.isolation.costly import costly
from raygate.web.context import TheVisit
from raygate.web.edge import page_router
from raygate.web.once import origin_of
from raygate.web.rendering import segment

router = page_router()

_PAGE_SIZE = 50


@router.get("/schedules")
@costly
async def list_schedules(visit: TheVisit, cursor: Text | None = None) -> Response:
    return visit.page(
        "schedules/schedules.html", page=await service.page(visit.gateway, visit.caller, cursor, _PAGE_SIZE)
    )


@router.get("/schedules/{name}")
@costly
async def show_schedule(visit: TheVisit, name: Name, cursor: str | None = None) -> Response:
    schedule = await service.get(visit.gateway, visit.caller, name)
    ticks = await service.history(visit.gateway, visit.caller, name, cursor, _PAGE_SIZE)
    return visit.page("schedules/schedule.html", schedule=schedule, ticks=ticks)


@router.post("/schedules/{name}/pause")
async def pause_schedule(visit: TheVisit, name: Name) -> Response:
    await service.pause(visit.gateway, visit.caller, name)
    return visit.go_to(f"/schedules/{name}")


@router.post("/schedules/{name}/resume")
async def resume_schedule(visit: TheVisit, name: Name) -> Response:
    await service.resume(visit.gateway, visit.caller, name)
    return visit.go_to(f"/schedules/{name}")


@router.post("/schedules/{name}/run")
@costly
async def run_schedule(visit: TheVisit, name: Name) -> Response:
    job = await service.run(visit.gateway, visit.caller, name, await origin_of(visit))
    return visit.go_to(f"/jobs/{segment(job.id)}")


@router.post("/schedules/{name}/remove")
async def remove_schedule(visit: TheVisit, name: Name) -> Response:
    await service.remove(visit.gateway, visit.caller, name)
    return visit.go_to("/schedules")
