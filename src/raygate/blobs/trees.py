"""Reading and deleting files that jobs have written, in a folder or in a bucket. Paths are lists of their parts."""

import asyncio
import contextlib
import errno
import os
import shutil
import stat
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from raygate.domain.errors import TooLarge, Unavailable
from raygate.domain.storage_views import StorageFile

T = TypeVar("T")
_CHUNK = 2**20
_DEEPEST = 64
_MOST_ENTRIES = 500_000
"""That are looked at for one page."""
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)


class Tree(Protocol):
    """A root that holds storages by key. One that is out of reach raises Unavailable."""

    async def has(self, key: str) -> bool:
        """False if the storage is not there, as when only another machine has it."""

    async def files(self, key: str, under: list[str], after: list[str], limit: int) -> list[StorageFile]:
        """In order of path: the files at or under `under` that come after `after`."""

    async def read(self, key: str, path: list[str]) -> tuple[int, AsyncIterator[bytes]] | None:
        """A file's size and content, or None if there is no such file."""

    async def delete(self, key: str) -> None: ...


@dataclass(frozen=True)
class FolderTree:
    """The gateway may be root, and jobs own what is below `base`. So no link is followed there, and no pipe is read."""

    base: Path
    inner: Sequence[str]

    async def has(self, key: str) -> bool:
        def look() -> bool:
            with self._folder([key]):
                return True

        return bool(await _in_thread(look))

    async def files(self, key: str, under: list[str], after: list[str], limit: int) -> list[StorageFile]:
        def walk() -> list[StorageFile]:
            with self._folder([key, *under[:-1]]) as folder:
                budget = iter(range(_MOST_ENTRIES))
                return list(islice(_walk(folder, under[:-1], under[-1:], after, budget), limit))

        return await _in_thread(walk) or []

    async def read(self, key: str, path: list[str]) -> tuple[int, AsyncIterator[bytes]] | None:
        def open_file() -> tuple[int, BinaryIO] | None:
            with self._folder([key, *path[:-1]]) as folder:
                descriptor = os.open(path[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            if not stat.S_ISREG((facts := os.fstat(descriptor)).st_mode):
                os.close(descriptor)
                return None
            return facts.st_size, os.fdopen(descriptor, "rb")

        async def content(left: int, file: BinaryIO) -> AsyncIterator[bytes]:
            with file:
                while chunk := await asyncio.to_thread(file.read, min(left, _CHUNK)):
                    left -= len(chunk)
                    yield chunk

        found = await _in_thread(open_file)
        return found and (found[0], content(*found))

    async def delete(self, key: str) -> None:
        def remove() -> None:
            with self._folder([]) as folder:
                try:
                    shutil.rmtree(key, dir_fd=folder)
                except PermissionError:
                    _make_writable(key, folder)
                    shutil.rmtree(key, dir_fd=folder)

        await _in_thread(remove)

    @contextlib.contextmanager
    def _folder(self, path: list[str]) -> Iterator[int]:
        with contextlib.ExitStack() as stack:
            folder = os.open(self.base, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            for name in (*self.inner, *path):
                folder = stack.enter_context(_entered(name, folder))
            yield folder


@contextlib.contextmanager
def _entered(name: str, parent: int) -> Iterator[int]:
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


def _walk(
    folder: int, at: list[str], only: list[str], after: list[str], budget: Iterator[int]
) -> Iterator[StorageFile]:
    for name in only or _names_in(folder, budget):
        path = [*at, name]
        if path < after[: len(path)]:
            continue
        with contextlib.suppress(FileNotFoundError):  # The job may be running.
            facts = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if stat.S_ISDIR(facts.st_mode) and len(path) < _DEEPEST:
                with _entered(name, folder) as child:
                    yield from _walk(child, path, [], after, budget)
            elif stat.S_ISREG(facts.st_mode) and path > after:
                changed = datetime.fromtimestamp(min(max(facts.st_mtime, 0), 2**35), UTC)
                yield StorageFile(name="/".join(path), size=facts.st_size, updated_at=changed)


def _names_in(folder: int, budget: Iterator[int]) -> list[str]:
    """Without those that are not printable text, which no client could ask for."""
    names = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if next(budget, None) is None:
                raise TooLarge(f"listing this takes a look at over {_MOST_ENTRIES} entries; name a folder within it")
            names.append(entry.name)
    return sorted(filter(str.isprintable, names))


def _make_writable(name: str, parent: int) -> None:
    """For folders that a job has left read-only. Root is never refused, so this runs with no more than its rights."""
    for _, _, _, folder in os.fwalk(name, dir_fd=parent):
        os.fchmod(folder, 0o700)


async def _in_thread(action: Callable[[], T]) -> T | None:
    """None if what it looks for is not there."""
    try:
        return await asyncio.to_thread(action)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise Unavailable(f"the gateway cannot use the storage's folder: {error.strerror or error}") from None
    except RecursionError:
        raise Unavailable("the storage's folders are nested too deeply") from None


class BucketTree:
    """obstore takes the endpoint and the credentials from the gateway's environment."""

    SCHEMES = ("s3://", "gs://", "az://", "abfs://", "abfss://")

    def __init__(self, url: str) -> None:
        from obstore.store import from_url

        with _bucket_errors():
            self._store = from_url(url, retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)})

    async def has(self, key: str) -> bool:
        return True

    async def files(self, key: str, under: list[str], after: list[str], limit: int) -> list[StorageFile]:
        prefix, found = "/".join([key, *under]), []
        with _bucket_errors():
            if under and not after:
                with contextlib.suppress(FileNotFoundError):
                    found.append(await self._store.head_async(prefix))
            async for batch in self._store.list(prefix, offset="/".join([key, *after]), chunk_size=limit):
                found += batch
                break
        return [
            StorageFile(name=each["path"].removeprefix(f"{key}/"), size=each["size"], updated_at=each["last_modified"])
            for each in found[:limit]
        ]

    async def read(self, key: str, path: list[str]) -> tuple[int, AsyncIterator[bytes]] | None:
        name = "/".join([key, *path])
        with _bucket_errors():
            try:
                size = (await self._store.head_async(name))["size"]
            except FileNotFoundError:
                return None

        async def content() -> AsyncIterator[bytes]:
            # In ranges, because one request has 30 seconds in all, however slowly its reader takes it.
            for start in range(0, size, 4 * _CHUNK):
                with _bucket_errors():
                    chunk = await self._store.get_range_async(name, start=start, end=min(start + 4 * _CHUNK, size))
                yield bytes(chunk)

        return size, content()

    async def delete(self, key: str) -> None:
        with _bucket_errors():
            async for batch in self._store.list(key, chunk_size=1000):
                await self._store.delete_async([each["path"] for each in batch])


@contextlib.contextmanager
def _bucket_errors() -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        raise Unavailable(
            f"the gateway cannot use the storage's bucket ({type(error).__name__}); it needs credentials of its own"
        ) from error
