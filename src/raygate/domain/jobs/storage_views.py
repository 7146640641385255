"""What the native API answers of a job's storage."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class StorageFile:
    """A file in a job's storage."""

    name: str
    """Its path within the storage."""
    size: int
    updated_at: datetime


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """An entry of a storage that cannot be fetched."""

    name: str
    """Its path within the storage. A byte that is not UTF-8 is written like \\xff."""
    reason: str
    holds_data: bool
    """Whether the entry may contain data. False for a symbolic link, a pipe, a socket or a device."""


@dataclass(frozen=True, kw_only=True)
class StoragePage:
    """One page of the listing of a job's storage."""

    items: list[StorageFile]
    left_out: list[LeftOut]
    """The entries that cannot be fetched. They count towards the page's limit too."""
    next_cursor: str | None = None
