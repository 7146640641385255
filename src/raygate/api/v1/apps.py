"""A project's Serve apps."""

from fastapi import APIRouter, Response

from raygate.api.context import TheCaller, TheGateway
from raygate.domain.app_views import AppInfo
from raygate.domain.apps.specs import Deploy
from raygate.domain.model import Text
from raygate.services.apps import apps

router = APIRouter(tags=["apps"])


@router.get("/apps")
async def list_apps(gateway: TheGateway, caller: TheCaller, all_projects: bool = False) -> list[AppInfo]:
    return await apps.every(gateway, caller, all_projects)


@router.post("/apps", status_code=202)
async def deploy_apps(gateway: TheGateway, caller: TheCaller, deploy: Deploy) -> list[AppInfo]:
    """Answers at once, with the apps that it names. A repeat changes nothing, except to try a failed app again."""
    return await apps.deploy(gateway, caller, deploy, deploy.hosting)


@router.get("/apps/{name}")
async def get_app(gateway: TheGateway, caller: TheCaller, name: Text) -> AppInfo:
    return await apps.get(gateway, caller, name)


@router.delete("/apps/{name}", status_code=202, response_class=Response)
async def delete_app(gateway: TheGateway, caller: TheCaller, name: Text) -> None:
    await apps.remove(gateway, caller, name)
