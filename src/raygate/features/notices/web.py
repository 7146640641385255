"""The page that shows channels, and their latest deliveries."""

from fastapi import Response

from raygate.features.notices import service
from raygate.services.isolation.costly import costly
from raygate.web.context import TheVisit
from raygate.web.edge import page_router

router = page_router()

_SHOWN = 10


@router.get("/channels")
@costly
async def list_channels(visit: TheVisit) -> Response:
    found = await service.every(visit.gateway, visit.caller)
    pages = [await service.delivery_page(visit.gateway, visit.caller, each.name, None, _SHOWN) for each in found]
    return visit.page("notices/channels.html", channels=list(zip(found, pages, strict=True)))
