"""All of the pages, added to the API's application."""

from fastapi import FastAPI, Response

from raygate.features.apps import web as serve
from raygate.features.inspecting import web as inspecting
from raygate.features.notices import web as channels
from raygate.features.programs import web as programs
from raygate.features.schedules import web as schedules
from raygate.features.sign_on import web as sign_on
from raygate.features.usage import web as usage
from raygate.services.gateway import Gateway
from raygate.web import assets, capacity, diagnosis, files, jobs, login, tokens
from raygate.web.context import TheBrowser
from raygate.web.logs import logs

_SECTIONS = [
    files,
    sign_on,
    diagnosis,
    assets,
    usage,
    channels,
    inspecting,
    login,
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
