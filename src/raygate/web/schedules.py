"""Schedules, and the history of each."""

from fastapi import Response

from raygate.domain.model import Name, Text
from raygate.services.schedules import schedules
from raygate.web.edge import page_router
from raygate.web.once import origin_of
from raygate.web.rendering import segment
from raygate.web.visit import TheVisit

router = page_router()

_PAGE_SIZE = 50


@router.get("/schedules")
async def list_schedules(visit: TheVisit, cursor: Text | None = None) -> Response:
    return visit.page("schedules.html", page=await schedules.page(visit.gateway, visit.caller, cursor, _PAGE_SIZE))


@router.get("/schedules/{name}")
async def show_schedule(visit: TheVisit, name: Name, cursor: str | None = None) -> Response:
    schedule = await schedules.get(visit.gateway, visit.caller, name)
    ticks = await schedules.history(visit.gateway, visit.caller, name, cursor, _PAGE_SIZE)
    return visit.page("schedule.html", schedule=schedule, ticks=ticks)


@router.post("/schedules/{name}/pause")
async def pause_schedule(visit: TheVisit, name: Name) -> Response:
    await schedules.pause(visit.gateway, visit.caller, name)
    return visit.go_to(f"/schedules/{name}")


@router.post("/schedules/{name}/resume")
async def resume_schedule(visit: TheVisit, name: Name) -> Response:
    await schedules.resume(visit.gateway, visit.caller, name)
    return visit.go_to(f"/schedules/{name}")


@router.post("/schedules/{name}/run")
async def run_schedule(visit: TheVisit, name: Name) -> Response:
    job = await schedules.run(visit.gateway, visit.caller, name, await origin_of(visit))
    return visit.go_to(f"/jobs/{segment(job.id)}")


@router.post("/schedules/{name}/remove")
async def remove_schedule(visit: TheVisit, name: Name) -> Response:
    await schedules.remove(visit.gateway, visit.caller, name)
    return visit.go_to("/schedules")
