"""Finds where a request to a project's apps leads, and whether it needs a token."""

import time
from dataclasses import dataclass

from raygate.domain.apps.records import base_path, longest_route, to_run
from raygate.domain.errors import NotFound, RaygateError, Unavailable
from raygate.features.apps import service
from raygate.rayclient.endpoint import Endpoint
from raygate.services.capacity.cluster_access import observe
from raygate.services.gateway import Gateway

_FRESH_SECONDS = 1.0


@dataclass(frozen=True)
class Destination:
    public: bool
    proxy: Endpoint | RaygateError
    """Serve's proxy, or what to tell a caller who has been let in."""


class Router:
    """Finds the destination of a request to an app. It forwards from a short-lived cache, but never refuses from it."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._recent: dict[str, tuple[float, service.ProjectApps, Endpoint | None]] = {}

    async def find(self, project: str, path: str, *, anonymous: bool) -> Destination:
        """Return the destination for `path`, which is the decoded part of the URL after the project's name."""
        if (recent := self._recent.get(project)) and time.monotonic() - recent[0] < _FRESH_SECONDS:
            known = destination(recent[1], recent[2], path)
            if isinstance(known.proxy, Endpoint) and (known.public or not anonymous):
                return known
        gateway, asked_at = self._gateway, time.monotonic()
        found = await gateway.db.read(service.read, project) if project in gateway.config.projects else None
        if found is None:
            self._recent.pop(project, None)
            return Destination(public=False, proxy=NotFound(f"project {project} has no apps"))
        proxy = (await observe(gateway, found.cluster)).serve_endpoint if found.cluster else None
        self._recent[project] = asked_at, found, proxy
        return destination(found, proxy, path)


def destination(found: service.ProjectApps, proxy: Endpoint | None, path: str) -> Destination:
    """Match a path to an app, and return its proxy or the error to answer with.

    Serve's routes lag behind the stored ones, so an app counts as public only where the two agree.
    """
    live = {app["route"]: name for name, app in found.observed.items()}
    desired = {version.route: version.name for version in found.versions} | {
        version.route: version.name for version in to_run(found.versions)
    }
    route = longest_route([*live, *desired], path)
    name = live.get(route) or desired.get(route)
    versions = [version for version in found.versions if version.name == name]
    if route is None or name is None or not versions:
        where = base_path(found.host.project) + path[:200]
        return Destination(public=False, proxy=NotFound(f"no app answers at {where}; `raygate app ls` lists them"))
    settled = desired.get(route) == name and all(version.route == route for version in versions if not version.failure)
    # A proxy on the way may merge slashes, and so lead to another app.
    public = settled and all(version.public for version in versions) and "//" not in path
    if proxy and route in live and found.observed[name]["serving"]:
        return Destination(public, proxy)
    return Destination(public, proxy=Unavailable(f"app {name} is not serving; `raygate app status {name}` says why"))
