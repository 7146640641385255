"""What the native API answers of a job's storage."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class StorageFile:
    name: str
    """Its path within the storage."""
    size: int
    updated_at: datetime
