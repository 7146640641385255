"""What the API says of users, their projects and their sign-ins. Light enough for a quick CLI to import."""

from dataclasses import dataclass, field
from datetime import datetime

from raygate.domain.states import Role

KEY_PREFIX = "rgkey_"
"""Starts the key of a terminal's sign-in, which is no token but buys them."""


@dataclass(frozen=True, kw_only=True)
class DeviceCode:
    key: str = field(repr=False)
    code: str
    path: str
    """Where a person enters the code. To be put after the gateway's address."""
    expires_in: float


@dataclass(frozen=True, kw_only=True)
class ShortToken:
    token: str = field(repr=False)
    project: str
    expires_in: float


@dataclass(frozen=True, kw_only=True)
class ProjectInfo:
    name: str
    role: Role
    """The caller's."""
    queues: list[str]
    """The first is its default."""


@dataclass(frozen=True, kw_only=True)
class UserInfo:
    name: str
    roles: dict[str, str]
    """By project, from grants and from tokens."""
    signed_in_at: datetime | None
    """The last time through the provider."""
    offboarded: bool


@dataclass(frozen=True, kw_only=True)
class Offboarding:
    """What an offboarding has ended, or in a dry run would end."""

    user: str
    projects: list[str]
    tokens: int
    waiting_jobs: int
    running_jobs: int
    schedules: int
    secrets: int
