"""What the API answers about users, their projects and their logins. It is light, so that the CLI starts quickly."""

from dataclasses import dataclass, field
from datetime import datetime

from raygate.domain.states import Role

KEY_PREFIX = "rgkey_"
"""The prefix of a terminal's login key. The key is not a token, but can be exchanged for tokens."""


@dataclass(frozen=True, kw_only=True)
class DeviceCode:
    """A terminal's pending login, with the code that the person confirms in a browser."""

    key: str = field(repr=False)
    code: str
    path: str
    """The page where the person enters the code, relative to the gateway's address."""
    expires_in: float


@dataclass(frozen=True, kw_only=True)
class ShortToken:
    """A short-lived token, with its default project and the seconds until it expires."""

    token: str = field(repr=False)
    project: str
    expires_in: float


@dataclass(frozen=True, kw_only=True)
class ProjectInfo:
    """A project that the caller can use."""

    name: str
    role: Role
    """The caller's role in the project."""
    queues: list[str]
    """The queues that the project may use. The first is its default."""


@dataclass(frozen=True, kw_only=True)
class UserInfo:
    """A user whom the gateway knows."""

    name: str
    roles: dict[str, str]
    """The user's role in each project, from grants and from tokens."""
    signed_in_at: datetime | None
    """When the user last logged in through the provider."""
    offboarded: bool


@dataclass(frozen=True, kw_only=True)
class Offboarding:
    """The counts of what offboarding a user has ended, or in a dry run would end."""

    user: str
    projects: list[str]
    tokens: int
    waiting_jobs: int
    running_jobs: int
    schedules: int
    secrets: int
