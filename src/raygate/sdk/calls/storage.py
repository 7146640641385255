"""The calls that read a job's storage. They work only where the gateway can reach that storage."""

import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from urllib.parse import quote

from raygate.domain.jobs.storage_views import LeftOut, StorageFile, StoragePage
from raygate.sdk.calls.files import save_download
from raygate.sdk.errors import Invalid
from raygate.sdk.http.blocking import call, stream
from raygate.sdk.http.transport import Transport, route

_PAGE_SIZE = 1000


class StorageCalls:
    _transport: Transport

    @stream
    async def storage_files(
        self, job: str, path: str = "", *, limit: int | None = None, left_out: Callable[[LeftOut], None] | None = None
    ) -> AsyncIterator[StorageFile]:
        """Yield the files in a job's storage, or those at or under `path`. A group's members share one storage.

        Each entry that cannot be fetched, such as a link, is logged as a warning, and passed to `left_out`.
        """
        cursor = None
        while limit is None or limit > 0:
            params = {"under": path or None, "cursor": cursor, "limit": min(limit or _PAGE_SIZE, _PAGE_SIZE)}
            page = await self._transport.ask(StoragePage, "GET", route("jobs", job, "storage"), params=params)
            for entry in page.left_out:
                logging.getLogger("raygate").warning("left out %s: %s", entry.name, entry.reason)
                if left_out:
                    left_out(entry)
            for file in page.items:
                yield file
            if not (cursor := page.next_cursor):
                return
            limit = None if limit is None else limit - len(page.items)

    @call
    async def get_storage_file(
        self, job: str, name: str, path: str | Path, *, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        """Download a file from a job's storage to `path`, which is replaced only once the file has fully arrived."""
        await save_download(self._transport, _route(job, name), name, path, progress)

    @stream
    async def read_storage_file(self, job: str, name: str) -> AsyncIterator[bytes]:
        """Yield the content of a file in a job's storage, in chunks."""
        async with self._transport.open(_route(job, name)) as response:
            async for chunk in response.aiter_bytes():
                yield chunk


def _route(job: str, name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or name.encode(errors="replace").decode() != name:
        raise Invalid(f"{name[:200]!r} is not a path within a job's storage; write it like checkpoints/model.pt")
    return f"{route('jobs', job, 'storage')}/{quote(name)}"
