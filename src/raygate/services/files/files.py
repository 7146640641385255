"""Stores and reads a project's files, which are for inputs and outputs that are too large for JSON."""

import time
from collections.abc import AsyncIterable, AsyncIterator

from raygate.blobs.base import MissingBlob
from raygate.domain.access.callers import Caller
from raygate.domain.errors import NotFound, Unavailable
from raygate.domain.file_names import check_file_name
from raygate.domain.jobs.records import Job
from raygate.domain.names import random_name
from raygate.domain.states import Role
from raygate.domain.views import FileInfo, Page
from raygate.services.clock import moment
from raygate.services.environments.packages import received
from raygate.services.gateway import Gateway
from raygate.services.job_lookup import find
from raygate.services.storage import limit as storage_limit
from raygate.store.access import audit
from raygate.store.content import files, trash
from raygate.store.db.database import Tx


async def put(
    gateway: Gateway, caller: Caller, name: str, content: AsyncIterable[bytes], job: Job | None = None
) -> tuple[FileInfo, str | None]:
    """Store a file. Returns its description, and the other user whose file it replaced, if any."""
    caller.require(Role.MEMBER, "put files")
    check_file_name(name)
    old = await gateway.db.read(files.get, caller.project, name)
    room = await storage_limit.room(gateway, caller.project, replaced=old.size if old else 0)
    async with received(gateway, room.within(content)) as upload:
        file = files.File(
            project=caller.project,
            name=name,
            key=random_name(24),
            size=upload.size,
            updated_by=caller.user,
            updated_at=time.time(),
            job=job.seq if job else None,
            job_id=job.id if job else None,
        )
        await gateway.db.write(trash.begin_upload, files.blob_prefix(file.key))
        await gateway.blobs.put(file.blob, upload.file)

    def store(tx: Tx) -> str | None:
        room.confirm(tx, file.size)
        replaced = files.put(tx, file)
        return audit.record_over(tx, caller, "file.put", name, replaced.updated_by if replaced else None)

    return _info(file), await gateway.db.write(store)


async def read(gateway: Gateway, caller: Caller, name: str) -> tuple[int, AsyncIterator[bytes]]:
    """Return a file's size and content. The first chunk is fetched here, to fail before a response begins."""
    check_file_name(name)
    file = await gateway.db.read(files.get, caller.project, name)
    if file is None:
        raise await gateway.db.read(_missing, caller.project, name)
    chunks = gateway.blobs.stream(file.blob)
    try:
        first = await anext(chunks, b"")
    except MissingBlob:
        raise Unavailable(f"the file {name} has just changed, or the blob store has lost it; try again") from None

    async def content() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return file.size, content()


async def page(gateway: Gateway, caller: Caller, prefix: str, cursor: str | None, limit: int) -> Page[FileInfo]:
    """Return a page of the files whose names begin with `prefix`, in order of name."""
    return _page_of(await gateway.db.read(files.page, caller.project, prefix, cursor, limit))


async def outputs(gateway: Gateway, caller: Caller, job_id: str, cursor: str | None, limit: int) -> Page[FileInfo]:
    """Return a page of the files that a job, or the members of a group, wrote last."""
    found = await gateway.db.read(lambda tx: files.page_of_job(tx, find(tx, caller, job_id).seq, cursor, limit))
    return _page_of(found)


async def remove(gateway: Gateway, caller: Caller, name: str) -> str | None:
    """Remove a file. Returns the other user who had written it, if any."""
    caller.require(Role.MEMBER, "remove files")
    check_file_name(name)

    def store(tx: Tx) -> str | None:
        if (removed := files.remove(tx, caller.project, name)) is None:
            raise _missing(tx, caller.project, name)
        return audit.record_over(tx, caller, "file.remove", name, removed.updated_by)

    return await gateway.db.write(store)


def _missing(tx: Tx, project: str, name: str) -> NotFound:
    if files.page(tx, project, f"{name}/", None, 1).items:
        return NotFound(f"{name} is a folder; write it as {name}/ for all that it holds")
    return NotFound(f"there is no file {name}; `raygate file ls` lists them")


def _page_of(found: Page[files.File]) -> Page[FileInfo]:
    return Page(items=[_info(file) for file in found.items], next_cursor=found.next_cursor)


def _info(file: files.File) -> FileInfo:
    return FileInfo(
        name=file.name, size=file.size, updated_by=file.updated_by, updated_at=moment(file.updated_at), job=file.job_id
    )
