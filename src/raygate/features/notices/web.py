"""The page that shows channels, and their latest deliveries."""

from fastapi import Response

from raygate.features.notices import service
from raygate.services.isolation.costly import costly
from raygate.web.context import TheContext
from raygate.web.edge import page_router

router = page_router()

_SHOWN = 10


@router.get("/channels")
@costly
async def list_channels(context: TheContext) -> Response:
    found = await service.every(context.gateway, context.caller)
    pages = [await service.delivery_page(context.gateway, context.caller, each.name, None, _SHOWN) for each in found]
    return context.page("notices/channels.html", channels=list(zip(found, pages, strict=True)))
