"""Forwards the requests under /apps/PROJECT to the project's Serve apps."""

import functools
from dataclasses import replace

import httpx2
from fastapi import APIRouter, FastAPI, Request, Response, WebSocket
from starlette.requests import HTTPConnection

from raygate.api.context import bearer_token, gateway_of
from raygate.api.edge import large_body
from raygate.api.forwarding import Forwarded, forward_socket, request_headers, target_of
from raygate.api.upstreams import upstreams_of
from raygate.domain.errors import NotFound, RaygateError
from raygate.features.apps.app_routes import Router

router = APIRouter(prefix="/apps/{project}", include_in_schema=False)

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_LARGEST_BODY = 2**30


@router.api_route("", methods=_METHODS)
@router.api_route("/{path:path}", methods=_METHODS)
async def call_app(request: Request) -> Response:
    target, client = await _route_and_authorize(request)
    body = large_body(request, "the request", _LARGEST_BODY)
    return Forwarded(client, request, target, request_headers(request), body)


@router.websocket("")
@router.websocket("/{path:path}")
async def connect_to_app(socket: WebSocket) -> None:
    target, client = await _route_and_authorize(socket)
    await forward_socket(client, socket, target)


@functools.cache
def _router(app: FastAPI) -> Router:
    return Router(app.state.gateway)


async def _route_and_authorize(connection: HTTPConnection) -> tuple[str, httpx2.AsyncClient]:
    """Check the caller's access to the app, and return the upstream path and the client to send it with.

    Without a token, a private app, a missing one and a missing project all look the same.
    """
    gateway, token = gateway_of(connection), bearer_token(connection)
    project, path = connection.path_params["project"], "/" + connection.path_params.get("path", "")
    target = target_of(connection, after=0)
    destination = await _router(connection.app).find(project, path, anonymous=not token)
    if not destination.public:
        caller = await gateway.access.authenticate(token)
        if not caller.role_in(project):
            raise NotFound(f"this token is for project {caller.project}, which has no app at this address")
        if project in caller.granted:
            caller = replace(caller, project=project, role=caller.granted[project])
        gateway.access.register_stream(caller)
    if isinstance(destination.proxy, RaygateError):
        raise destination.proxy
    return gateway.config.server.path_prefix + target, upstreams_of(connection).client(destination.proxy)
