"""What the API answers about the configuration."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ConfigInfo:
    """The configuration that is in force."""

    version: int | None
    """The number of the stored version, or None if the configuration comes from the server's file."""
    content: dict[str, Any]
    """The configuration, without the keys that come only from the server's file."""


@dataclass(frozen=True, kw_only=True)
class ConfigVersion:
    """One stored version of the configuration: who applied it, and when."""

    version: int
    user: str
    at: datetime
    summary: str


@dataclass(frozen=True, kw_only=True)
class Misfit:
    """Waiting jobs of one kind that could not start under a new configuration."""

    project: str
    job: str
    """The id of the first of these jobs."""
    count: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class ConfigChange:
    """What applying a configuration changes, and which waiting jobs could no longer start."""

    changes: list[str]
    misfits: list[Misfit]
    version: int | None = None
    """The number of the new version, if one was stored."""
