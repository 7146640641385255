"""A job's storage, where the gateway can read it."""

from collections.abc import AsyncIterator, Callable
from pathlib import Path

from raygate.domain.storage_views import StorageFile
from raygate.sdk.blocking import call, stream
from raygate.sdk.files import save_download
from raygate.sdk.link import Link, route


class StorageCalls:
    _link: Link

    @stream
    async def storage_files(self, job: str, path: str = "", *, limit: int | None = None) -> AsyncIterator[StorageFile]:
        """The files in a job's storage, or those at or under `path`. A group's is the one that its members share."""
        async for file in self._link.pages(StorageFile, route("jobs", job, "storage"), limit, under=path or None):
            yield file

    @call
    async def get_storage_file(
        self, job: str, name: str, path: str | Path, *, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        """Save a file of a job's storage at `path`, which is replaced only once all of it has arrived."""
        await save_download(self._link, route("jobs", job, "storage", *name.split("/")), name, path, progress)

    @stream
    async def read_storage_file(self, job: str, name: str) -> AsyncIterator[bytes]:
        """Its bytes, in pieces."""
        async with self._link.open(route("jobs", job, "storage", *name.split("/"))) as response:
            async for chunk in response.aiter_bytes():
                yield chunk
