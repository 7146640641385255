"""Serve's REST protocol, with a Serve instance of its own for each project. Its CLI takes no unknown key."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import from_json

from raygate.api.context import TheCaller, TheGateway
from raygate.domain.apps.specs import OWN_KEY, Hosting, ServeConfig
from raygate.domain.apps.views import AppState
from raygate.domain.errors import Invalid
from raygate.features.apps import service
from raygate.services.isolation.costly import costly

router = APIRouter(prefix="/api/serve", include_in_schema=False)

_CHECKED_HERE = ("name", "route_prefix", "import_path", "runtime_env", "args")


@router.put("/applications/")
async def put_applications(request: Request, gateway: TheGateway, caller: TheCaller) -> Response:
    try:
        body = from_json(await request.body(), allow_inf_nan=False)
    except ValueError as error:
        raise Invalid(f"the body is not valid JSON: {error}") from None
    hosting = Hosting.parse({"queue": request.path_params.get("queue")})
    await service.deploy(gateway, caller, ServeConfig.parse(body), hosting, only_these=True)
    return Response()


@router.get("/applications/")
@costly
async def get_applications(gateway: TheGateway, caller: TheCaller) -> Response:
    options, found = await service.details(gateway, caller)
    return JSONResponse(
        {
            # `serve shutdown` does nothing unless there is a node here.
            "controller_info": {"node_id": "raygate"} if found else {},
            "proxies": {},
            "applications": {app.info.name: _application(app) for app in found},
            "target_capacity": options.get("target_capacity"),
        }
    )


@router.delete("/applications/")
async def delete_applications(gateway: TheGateway, caller: TheCaller) -> Response:
    await service.remove(gateway, caller, None)
    return Response()


def _application(app: service.AppView) -> dict[str, Any]:
    version, info, observed = app
    # The CLI validates this reply, so one config that Serve refuses would hide the status of every app.
    config = {key: value for key, value in info.config.items() if version.accepted or key in _CHECKED_HERE}
    if own := {key: value for key, value in (("public", info.public), ("secrets", info.secrets)) if value}:
        config["runtime_env"] = config.get("runtime_env", {}) | {OWN_KEY: own}
    return {
        "name": info.name,
        "route_prefix": version.route,
        "docs_path": observed.get("docs_path"),
        "status": "DEPLOY_FAILED" if info.state is AppState.FAILED else info.state.name,
        "message": info.reason,
        "last_deployed_time_s": version.deployed_at,
        "deployed_app_config": config,
        "source": "declarative",
        "deployments": observed.get("deployments", {}),
        "external_scaler_enabled": config.get("external_scaler_enabled", False),
    }
