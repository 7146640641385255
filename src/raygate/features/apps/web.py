"""The pages that show Serve apps. The apps themselves answer under /apps/."""

from fastapi import Response

from raygate.domain.errors import Conflict, Unavailable
from raygate.domain.model import Text
from raygate.features.apps import service
from raygate.features.apps.app_logs import AppLog
from raygate.services.isolation.costly import costly
from raygate.web.context import TheContext
from raygate.web.edge import page_router
from raygate.web.logs.terminal import Terminal

router = page_router()

_LINES = 100
_LONGEST_LINE = 2000


@router.get("/serve")
@costly
async def list_apps(context: TheContext) -> Response:
    return context.page(
        "apps/serve.html", apps=await service.every(context.gateway, context.caller, context.everywhere), log=None
    )


@router.get("/serve/{name}")
async def show_app(context: TheContext, name: Text) -> Response:
    app, log, problem = await service.get(context.gateway, context.caller, name), b"", ""
    try:
        log = await AppLog(context.gateway, context.caller, name).read(_LINES)
    except (Conflict, Unavailable) as error:
        problem = str(error)
    terminal = Terminal()
    lines = [terminal.html(line[:_LONGEST_LINE]) for line in log.decode(errors="replace").split("\n")[:-1]]
    return context.page("apps/serve.html", apps=[app], log=lines, problem=problem)
