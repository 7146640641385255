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
    name: str
    status: str
    """In Serve's words, such as HEALTHY or UPDATING."""
    message: str
    replicas: int
    """Those that are running."""
    target_replicas: int


@dataclass(frozen=True, kw_only=True)
class AppInfo:
    name: str
    project: str
    state: AppState
    """Of its latest deploy. If that failed, an earlier one may still be serving."""
    reason: str
    """Why it waits or failed. It may be a traceback."""
    serving: bool
    path: str | None
    """Where it answers, after the gateway's address. None if it has no route. Like `public`, it is that of
    the earlier version if the latest has failed.
    """
    public: bool
    secrets: list[str]
    deployments: list[DeploymentInfo]
    job: str | None
    """The job that holds the cluster of the project's apps."""
    cluster: str | None
    deployed_by: str
    deployed_at: datetime
    config: dict[str, Any]
    """As in a Serve config. Only whoever deployed it sees the values of `env_vars`."""
