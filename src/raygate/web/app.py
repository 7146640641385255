"""All of the pages, added to the API's application."""

from fastapi import FastAPI, Response

from raygate.services.gateway import Gateway
from raygate.web import (
    assets,
    capacity,
    channels,
    diagnosis,
    files,
    inspecting,
    jobs,
    logs,
    programs,
    schedules,
    serve,
    sign_in,
    sign_on,
    tokens,
    usage,
)
from raygate.web.visit import TheBrowser

_SECTIONS = [
    files,
    sign_on,
    diagnosis,
    assets,
    usage,
    channels,
    inspecting,
    sign_in,
    schedules,
    jobs,
    logs,
    capacity,
    programs,
    serve,
    tokens,
]


def add_pages(app: FastAPI, gateway: Gateway) -> None:
    for section in _SECTIONS:
        app.include_router(section.router, include_in_schema=False)
    if gateway.config.server.path_prefix:
        # The gateway's address, as it is printed, has no final slash.
        app.add_api_route("", _to_first_page, include_in_schema=False)


async def _to_first_page(browser: TheBrowser) -> Response:
    return browser.go_to("/")
