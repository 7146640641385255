"""Channels, and their latest deliveries."""

from fastapi import Response

from raygate.services.notices import channels
from raygate.web.edge import page_router
from raygate.web.visit import TheVisit

router = page_router()

_SHOWN = 10


@router.get("/channels")
async def list_channels(visit: TheVisit) -> Response:
    found = await channels.every(visit.gateway, visit.caller)
    pages = [await channels.delivery_page(visit.gateway, visit.caller, each.name, None, _SHOWN) for each in found]
    return visit.page("channels.html", channels=list(zip(found, pages, strict=True)))
