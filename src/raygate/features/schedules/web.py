"""The pages that show schedules, and the history of each."""

from fastapi import Response

from raygate.domain.model import Name, Text
from raygate.features.schedules import service
from raygate.services.isolation.costly import costly
from raygate.web.context import TheContext
from raygate.web.edge import page_router
from raygate.web.once import origin_of
from raygate.web.rendering import segment

router = page_router()

_PAGE_SIZE = 50


@router.get("/schedules")
@costly
async def list_schedules(context: TheContext, cursor: Text | None = None) -> Response:
    return context.page(
        "schedules/schedules.html", page=await service.page(context.gateway, context.caller, cursor, _PAGE_SIZE)
    )


@router.get("/schedules/{name}")
@costly
async def show_schedule(context: TheContext, name: Name, cursor: str | None = None) -> Response:
    schedule = await service.get(context.gateway, context.caller, name)
    ticks = await service.history(context.gateway, context.caller, name, cursor, _PAGE_SIZE)
    return context.page("schedules/schedule.html", schedule=schedule, ticks=ticks)


@router.post("/schedules/{name}/pause")
async def pause_schedule(context: TheContext, name: Name) -> Response:
    await service.pause(context.gateway, context.caller, name)
    return context.go_to(f"/schedules/{name}")


@router.post("/schedules/{name}/resume")
async def resume_schedule(context: TheContext, name: Name) -> Response:
    await service.resume(context.gateway, context.caller, name)
    return context.go_to(f"/schedules/{name}")


@router.post("/schedules/{name}/run")
@costly
async def run_schedule(context: TheContext, name: Name) -> Response:
    job = await service.run(context.gateway, context.caller, name, await origin_of(context))
    return context.go_to(f"/jobs/{segment(job.id)}")


@router.post("/schedules/{name}/remove")
async def remove_schedule(context: TheContext, name: Name) -> Response:
    await service.remove(context.gateway, context.caller, name)
    return context.go_to("/schedules")
