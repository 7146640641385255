"""Fetches an uploaded working directory."""

import contextlib
from collections.abc import AsyncIterator
from typing import BinaryIO

from raygate.services.environments.packages import received
from raygate.services.gateway import Gateway
from raygate.store.content.packages import Package


@contextlib.asynccontextmanager
async def downloaded(gateway: Gateway, package: Package) -> AsyncIterator[BinaryIO]:
    """Copy a package from the blob store to a temporary file, which lasts as long as the context."""
    async with received(gateway, gateway.blobs.stream(package.blob)) as copy:
        yield copy.file
