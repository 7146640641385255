"""What the native API answers about Serve apps. Plain dataclasses, as in `views`."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any


class AppState(StrEnum):
    DEPLOYING = "deploying"
    RUNNING = "running"
    UNHEALTHY = "unhealthy"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class DeploymentInfo:
    """One of a Serve app's deployments."""

    name: str
    status: str
    """Serve's status for the deployment, such as HEALTHY or UPDATING."""
    message: str
    replicas: int
    """How many replicas are running."""
    target_replicas: int


@dataclass(frozen=True, kw_only=True)
class AppInfo:
    """A Serve app and its state."""

    name: str
    project: str
    state: AppState
    """The state of the app's latest deploy. If that failed, an earlier version may still be serving."""
    reason: str
    """Why the app waits or failed. This may be a traceback."""
    serving: bool
    path: str | None
    """The app's path, relative to the gateway's address, or None if it has no route.

    If the latest version has failed, this and `public` describe the earlier version.
    """
    public: bool
    secrets: list[str]
    deployments: list[DeploymentInfo]
    job: str | None
    """The id of the job that keeps up the cluster of the project's apps."""
    cluster: str | None
    deployed_by: str
    deployed_at: datetime
    config: dict[str, Any]
    """The app's entry in a Serve config. Only whoever deployed it sees the values of `env_vars`."""
