"""All of the API's routes in one application."""

from typing import Any

from fastapi import FastAPI, Request

from raygate.api import app_proxy, costly, dashboard, edge, metrics, probes, ray_jobs, ray_serve
from raygate.api.context import TheCaller
from raygate.api.taking_turns import TakingTurns
from raygate.api.v1 import (
    access,
    apps,
    capacity,
    channels,
    configuration,
    diagnosis,
    events,
    files,
    groups,
    in_job,
    inspecting,
    jobs,
    packages,
    programs,
    schedules,
    sign_in,
    sign_on,
    storage,
    usage,
    users,
)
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
        sign_in,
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
    app.state.costly_routes = set(costly.ROUTES)
    app.add_middleware(TakingTurns)
    edge.install(app, gateway)
    for router in _RAY_ROUTERS:
        app.include_router(router)
    for router in _V1_ROUTERS:
        app.include_router(router, prefix="/v1", responses={"default": _PROBLEM})
    for router in _RAY_ROUTERS:
        app.include_router(router, prefix="/q/{queue}")
    app.include_router(app_proxy.router)
    app.include_router(probes.router)
    app.include_router(metrics.router)
    app.add_api_route("/v1/openapi.json", _openapi, include_in_schema=False)
    return app


async def _openapi(request: Request, _caller: TheCaller) -> dict[str, Any]:
    schema: dict[str, Any] = request.app.openapi()
    bearer = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    where = {"servers": [{"url": request.scope["root_path"] or "/"}], "security": [{"token": []}]}
    return schema | where | {"components": schema["components"] | bearer}
