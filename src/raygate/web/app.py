"""Adds the web pages to the API's application."""

from fastapi import FastAPI, Response

from raygate.services.gateway import Gateway
from raygate.web import assets, capacity, diagnosis, files, jobs, login, tokens
from raygate.web.context import TheBrowser
from raygate.web.logs import logs
from raygate.web.rendering import Templates

_SECTIONS = (files, diagnosis, assets, login, jobs, logs, capacity, tokens)


def add_pages(app: FastAPI, gateway: Gateway) -> None:
    """Add the pages of the core and of the features to the application."""
    app.state.templates = Templates(gateway.features)
    routers = [section.router for section in _SECTIONS] + [each for f in gateway.features for each in f.pages]
    for router in routers:
        app.include_router(router, include_in_schema=False)
    if gateway.config.server.path_prefix:
        # The gateway's address, as it is printed, has no final slash.
        app.add_api_route("", _to_first_page, include_in_schema=False)


async def _to_first_page(browser: TheBrowser) -> Response:
    return browser.go_to("/")
