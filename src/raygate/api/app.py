"""All of the API's routes in one application."""

from typing import Any

from fastapi import FastAPI, Request

from raygate.api import dashboard, edge, metrics, probes
from raygate.api.context import TheCaller
from raygate.api.limiting import TakingTurns
from raygate.api.ray import jobs as ray_jobs
from raygate.api.v1 import (
    access,
    capacity,
    configuration,
    diagnosis,
    events,
    files,
    groups,
    in_job,
    jobs,
    login,
    packages,
    storage,
    users,
)
from raygate.features.apps import api as apps
from raygate.features.apps import proxy, ray_serve
from raygate.features.inspecting import api as inspecting
from raygate.features.notices import api as channels
from raygate.features.programs import api as programs
from raygate.features.schedules import api as schedules
from raygate.features.sign_on import api as sign_on
from raygate.features.usage import api as usage
from raygate.services.gateway import Gateway

_RAY_ROUTERS = [ray_jobs.router, ray_serve.router]
_V1_ROUTERS = [
    module.router
    for module in (
        sign_on,
        users,
        channels,
        usage,
        packages,
        jobs,
        groups,
        events,
        programs,
        files,
        in_job,
        inspecting,
        capacity,
        configuration,
        access,
        apps,
        dashboard,
        diagnosis,
        schedules,
        storage,
        login,
    )
]
_PROBLEM = {
    "description": "An error, as problem details. `detail` says what to do.",
    "content": {
        "application/problem+json": {
            "schema": {
                "type": "object",
                "properties": {
                    "title": {"type": "string"},
                    "status": {"type": "integer"},
                    "detail": {"type": "string"},
                },
            }
        }
    },
}


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="Raygate",
        version=access.VERSION,
        redirect_slashes=False,
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.gateway = gateway
    app.add_middleware(TakingTurns)
    edge.install(app, gateway)
    for router in _RAY_ROUTERS:
        app.include_router(router)
    for router in _V1_ROUTERS:
        app.include_router(router, prefix="/v1", responses={"default": _PROBLEM})
    for router in _RAY_ROUTERS:
        app.include_router(router, prefix="/q/{queue}")
    app.include_router(proxy.router)
    app.include_router(probes.router)
    app.include_router(metrics.router)
    app.add_api_route("/v1/openapi.json", _openapi, include_in_schema=False)
    return app


async def _openapi(request: Request, _caller: TheCaller) -> dict[str, Any]:
    schema: dict[str, Any] = request.app.openapi()
    bearer = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    where = {"servers": [{"url": request.scope["root_path"] or "/"}], "security": [{"token": []}]}
    return schema | where | {"components": schema["components"] | bearer}
