"""What the native API answers about channels. Plain dataclasses, as in `views`."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum


class ChannelKind(StrEnum):
    WEBHOOK = "webhook"
    SLACK = "slack"
    MAIL = "mail"


class DeliveryState(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class ChannelInfo:
    name: str
    kind: ChannelKind
    target: str
    """The host, or the mail addresses. The rest of a URL is never shown."""
    pending: int
    """Notices that have yet to arrive."""
    problem: str | None
    """Why the latest try failed, if it did."""
    updated_by: str
    updated_at: datetime
    signing_secret: str | None = None
    """Of a webhook, and only in the answer to setting it."""


@dataclass(frozen=True, kw_only=True)
class DeliveryInfo:
    id: str
    """The receiver sees the same id in every try."""
    type: str
    job: str | None
    state: DeliveryState
    tries: int
    problem: str | None
    """Why the latest try failed, if it did."""
    created_at: datetime
    next_try_at: datetime | None
    ended_at: datetime | None
