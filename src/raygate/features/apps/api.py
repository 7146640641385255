"""The API's routes for a project's Serve apps."""

import contextlib
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from raygate.api.context import StreamingCaller, TheCaller, TheGateway
from raygate.domain.apps.specs import Deploy
from raygate.domain.apps.views import AppInfo
from raygate.domain.errors import Conflict
from raygate.domain.model import Text
from raygate.features.apps import service
from raygate.features.apps.app_logs import MOST_LINES, AppLog
from raygate.services.isolation.costly import costly

router = APIRouter(tags=["apps"])


@router.get("/apps")
@costly
async def list_apps(gateway: TheGateway, caller: TheCaller, all_projects: bool = False) -> list[AppInfo]:
    return await service.every(gateway, caller, all_projects)


@router.post("/apps", status_code=202)
async def deploy_apps(gateway: TheGateway, caller: TheCaller, deploy: Deploy) -> list[AppInfo]:
    """Deploy apps, and answer before they run. A repeat changes nothing, except to try a failed app again."""
    return await service.deploy(gateway, caller, deploy, deploy.hosting)


@router.get("/apps/{name}")
async def get_app(gateway: TheGateway, caller: TheCaller, name: Text) -> AppInfo:
    return await service.get(gateway, caller, name)


@router.get("/apps/{name}/log", response_class=StreamingResponse)
async def read_app_log(
    gateway: TheGateway,
    caller: StreamingCaller,
    name: Text,
    tail: Annotated[int, Query(ge=0, le=MOST_LINES, description="The last so many lines of each stream.")] = 100,
    follow: Annotated[
        bool, Query(description="Go on until the app is removed. Empty lines only keep it open.")
    ] = False,
) -> Response:
    """Return what an app's replicas have printed and logged. Each line begins with its deployment and replica."""
    log = AppLog(gateway, caller, name)
    headers = {"X-Content-Type-Options": "nosniff", "X-Accel-Buffering": "no"}
    if not follow:
        return PlainTextResponse(await log.read(tail), headers=headers)
    first = b""
    with contextlib.suppress(Conflict):
        first = await log.read(tail, MOST_LINES)
    pieces = (lines or b"\n" async for lines in log.follow(first))
    return StreamingResponse(pieces, headers=headers, media_type="text/plain")


@router.delete("/apps/{name}", status_code=202, response_class=Response)
async def delete_app(gateway: TheGateway, caller: TheCaller, name: Text) -> None:
    await service.remove(gateway, caller, name)
