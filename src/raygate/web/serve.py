"""Serve apps. The apps themselves answer under /apps/."""

from fastapi import Response

from raygate.services.apps import apps
from raygate.web.edge import page_router
from raygate.web.visit import TheVisit

router = page_router()


@router.get("/serve")
async def list_apps(visit: TheVisit) -> Response:
    return visit.page("serve.html", apps=await apps.every(visit.gateway, visit.caller, visit.everywhere))
