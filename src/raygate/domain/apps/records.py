"""Serve apps as they are recorded, and the rules for which version runs and which app a path leads to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from raygate.domain.capacity.clusters import ClusterSpec


@dataclass(frozen=True, kw_only=True)
class AppVersion:
    """One deployed version of an app.

    The latest version is kept. So is the last one that ran, until the latest has run.
    """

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
    """Whether Serve has found the version's config valid."""
    proven: bool
    """Whether the version has been seen running."""
    failure: str | None
    """Why the version failed, if it did so before it ever ran."""
    token_digest: str
    """The digest of the token with which the app reads the project's files."""


@dataclass(frozen=True, kw_only=True)
class AppHost:
    """A project's settings and state for hosting its apps."""

    project: str
    user: str
    """Who deployed last, and so in whose name the hosting job is submitted."""
    hosting: dict[str, Any]
    grown: dict[str, float]
    """The `cpus` and `gpus` that the apps have turned out to need, above what `hosting` asks for."""
    options: dict[str, Any]
    hosting_job: int | None
    """The number of the job that keeps the cluster up, and through which the queue is charged."""
    cluster: str | None
    """The cluster that has the apps. It is stored before the first call to Serve there, until the apps are gone."""
    cluster_spec: ClusterSpec | None
    observed: dict[str, Any]
    """What Serve last reported of each app, and for which version, by the app's name."""
    trouble: str
    """Why the stored versions cannot be deployed at present, or ""."""


def latest(versions: Iterable[AppVersion]) -> dict[str, AppVersion]:
    """Return each app's latest version, by name. `versions` must be oldest first."""
    return {version.name: version for version in versions}


def to_run(versions: Sequence[AppVersion]) -> list[AppVersion]:
    """Choose the versions to run: each app's latest that has not failed, unless a later deploy has taken its route."""
    candidates = sorted(latest(v for v in versions if not v.failure).values(), key=lambda version: version.id)
    return list({version.route or version.id: version for version in candidates}.values())


def base_path(project: str) -> str:
    """Return the path on the gateway under which a project's apps are served."""
    return f"/apps/{project}"


def longest_route(routes: Iterable[str | None], path: str) -> str | None:
    """Return the longest route that is a prefix of `path`, as Serve's proxy would choose it."""
    matching = (route for route in routes if route and f"{path}/".startswith(route.rstrip("/") + "/"))
    return max(matching, key=len, default=None)
