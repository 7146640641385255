"""What every blob store does. Keys are made by Raygate, never by users."""

from collections.abc import AsyncIterator
from typing import BinaryIO, Protocol


class MissingBlob(Exception):
    pass


class Blobs(Protocol):
    """A store that is full or out of reach raises Unavailable."""

    async def put(self, key: str, content: bytes | BinaryIO) -> None:
        """Returns once all of it is durable. A reader sees all of it or none."""

    async def get(self, key: str, start: int = 0) -> bytes:
        """For small blobs. `start` must lie inside it."""

    def stream(self, key: str) -> AsyncIterator[bytes]: ...

    def keys(self) -> AsyncIterator[str]:
        """Those that are added or deleted meanwhile may be listed or not."""

    async def delete(self, keys: list[str]) -> None:
        """Whether they exist or not."""

    async def delete_under(self, prefix: str) -> None:
        """Every key that starts with `prefix` and a slash."""
