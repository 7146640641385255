"""Everything that the SDK raises: the gateway's refusals, and two errors that only a client can have."""

from raygate.domain.errors import (
    Conflict,
    Forbidden,
    Invalid,
    LimitReached,
    NotFound,
    RaygateError,
    TooLarge,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "Conflict",
    "DeadlineExceeded",
    "Forbidden",
    "Invalid",
    "LimitReached",
    "NotFound",
    "RaygateError",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
]


class Unreachable(Unavailable):
    """No gateway answers at the address."""


class DeadlineExceeded(RaygateError, TimeoutError):
    """The caller's time ran out. The job goes on."""
