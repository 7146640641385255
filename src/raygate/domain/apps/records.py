"""Serve apps as they are recorded, and the rules for which version runs and which app a path leads to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from raygate.domain.capacity.clusters import ClusterSpec


@dataclass(frozen=True, kw_only=True)
class AppVersion:
    """One deploy of one app. An app has its latest and, until that has run, the last one that did."""

    id: int
    project: str
    name: str
    route: str | None
    public: bool
    secrets: list[str]
    sealed: str
    """Its Serve config and the values of its secrets, encrypted."""
    packages: dict[str, str]
    user: str
    deployed_at: float
    accepted: bool
    """Serve has found its config valid."""
    proven: bool
    """It has been seen running."""
    failure: str | None
    """Why it was given up before it ever ran."""


@dataclass(frozen=True, kw_only=True)
class AppHost:
    """Where a project's apps live."""

    project: str
    user: str
    """Who deployed last, and so in whose name the hosting job is submitted."""
    hosting: dict[str, Any]
    grown: dict[str, float]
    """The `cpus` and `gpus` that the apps have turned out to need, above what `hosting` asks for."""
    options: dict[str, Any]
    hosting_job: int | None
    """The job that holds the cluster, and through which the queue is charged."""
    cluster: str | None
    """Stored before Serve is first called there, and kept until the apps are off it again."""
    cluster_spec: ClusterSpec | None
    observed: dict[str, Any]
    """By app: what Serve last said of it, and of which version."""
    trouble: str
    """Why the apps cannot be brought to what is desired."""


def latest(versions: Iterable[AppVersion]) -> dict[str, AppVersion]:
    """By name. `versions` are oldest first."""
    return {version.name: version for version in versions}


def to_run(versions: Sequence[AppVersion]) -> list[AppVersion]:
    """Each app's latest version that has not failed, unless a later deploy has taken its route."""
    candidates = sorted(latest(v for v in versions if not v.failure).values(), key=lambda version: version.id)
    return list({version.route or version.id: version for version in candidates}.values())


def base_path(project: str) -> str:
    return f"/apps/{project}"


def longest_route(routes: Iterable[str | None], path: str) -> str | None:
    """The one that Serve's proxy would choose."""
    matching = (route for route in routes if route and f"{path}/".startswith(route.rstrip("/") + "/"))
    return max(matching, key=len, default=None)
