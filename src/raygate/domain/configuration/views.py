"""What the API answers about the configuration."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ConfigInfo:
    version: int | None
    """None if the server's file holds the configuration."""
    content: dict[str, Any]
    """Without the keys that come only from the file."""


@dataclass(frozen=True, kw_only=True)
class ConfigVersion:
    version: int
    user: str
    at: datetime
    summary: str


@dataclass(frozen=True, kw_only=True)
class Misfit:
    """Waiting jobs of one kind that could not start under a new configuration."""

    project: str
    job: str
    """The first of them."""
    count: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class ConfigChange:
    changes: list[str]
    misfits: list[Misfit]
    version: int | None = None
    """Set if a new version was stored."""
