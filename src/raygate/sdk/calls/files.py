"""The calls for a project's files: inputs and outputs that are too large for JSON."""

import dataclasses
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

import httpx2

from raygate.domain.access.views import Identity
from raygate.domain.file_names import check_file_name
from raygate.domain.quantities import format_bytes
from raygate.domain.views import PREVIOUS_WRITER, FileInfo
from raygate.sdk.errors import Conflict, Invalid, NotFound, TooLarge
from raygate.sdk.http.blocking import call, stream
from raygate.sdk.http.decoding import decode
from raygate.sdk.http.transport import Transport, route

_Progress = Callable[[str, int, int], None]
_logger = logging.getLogger("raygate")


class FileCalls:
    _transport: Transport

    @stream
    async def files(self, prefix: str = "", *, limit: int | None = None) -> AsyncIterator[FileInfo]:
        """Yield the project's files whose names start with `prefix`, in order of name."""
        async for info in self._transport.pages(FileInfo, route("files"), limit, prefix=prefix or None):
            yield info

    @call
    async def put_file(
        self,
        name: str,
        source: str | Path | IO[bytes],
        *,
        progress: Callable[[str, int, int], None] | None = None,
        replace: bool = False,
    ) -> FileInfo:
        """Store a local file or folder, or the content of an open file, as the project's file `name`.

        A stored file of that name is replaced. A folder's files are added to those already stored under `name`; with
        `replace`, the others there are then removed. For a folder, the result's name ends in / and its size is the sum.
        """
        label = str(source) if isinstance(source, str | Path) else f"the content of {name}"
        with _local_errors("read", label), _telling_of_others(f"{name} replaces what", "wrote") as others:
            if isinstance(source, str | Path) and await self._transport.work(Path(source).is_dir):
                return await self._put_folder(name, Path(source), progress, replace, others)
            path = _route(name)
            with ExitStack() as stack:
                file = await self._transport.work(_rewindable, source, stack)
                await self._check_size(label, file.seek(0, os.SEEK_END))
                return await self._put(path, file, label, progress, others)

    @call
    async def get_file(
        self, name: str, path: str | Path, *, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        """Download a project's file or folder to `path`. A local file is replaced only once it has fully arrived."""
        if name.endswith("/"):
            prefix, found = name, await self._folder(name)
        else:
            try:
                await save_download(self._transport, _route(name), name, path, progress)
            except NotFound:
                prefix = f"{name}/"
                if not (found := await self._listed(prefix)):
                    raise
            else:
                if await self._listed(f"{name}/", limit=1):
                    _logger.warning("%s is also a folder, which was left out; fetch that as %s/", name, name)
                return
        places = places_within(Path(path), [file.name.removeprefix(prefix) for file in found])
        whole = _Sum(prefix, sum(file.size for file in found), progress)
        for file, place in zip(found, places, strict=True):
            await save_download(self._transport, _route(file.name), prefix, place, whole.show)
            whole.done += file.size

    @stream
    async def read_file(self, name: str) -> AsyncIterator[bytes]:
        """Yield the content of a project's file, in chunks."""
        async with self._transport.open(_route(name)) as response:
            async for chunk in response.aiter_bytes():
                yield chunk

    @call
    async def delete_file(self, name: str) -> None:
        """Remove a project's file or, if `name` ends in /, every file in that folder."""
        with _telling_of_others("removed what", f"wrote to {name}") as others:
            if name.endswith("/"):
                await self._delete_each([file.name for file in await self._folder(name)], others)
            else:
                others.add(previous_writer(await self._transport.send("DELETE", _route(name))))

    async def _listed(self, prefix: str, limit: int | None = None) -> list[FileInfo]:
        return [info async for info in self._transport.pages(FileInfo, route("files"), limit, prefix=prefix)]

    async def _folder(self, prefix: str) -> list[FileInfo]:
        if not (found := await self._listed(prefix)):
            raise NotFound(f"there is no folder {prefix}; `raygate file ls` lists the files")
        return found

    async def _check_size(self, label: str, size: int) -> None:
        if size > (limit := (await self._transport.ask(Identity, "GET", route("me"))).max_file_size):
            raise TooLarge(f"{label} is {format_bytes(size)}, and the gateway's limit is {format_bytes(limit)}")

    async def _put(
        self, path: str, file: IO[bytes], label: str, progress: _Progress | None, others: set[str]
    ) -> FileInfo:
        from raygate.sdk.packaging.uploads import send_file

        response = await send_file(self._transport, path, file, label, progress)
        others.add(previous_writer(response))
        return decode(FileInfo, response.json())

    async def _put_folder(
        self, name: str, folder: Path, progress: _Progress | None, replace: bool, others: set[str]
    ) -> FileInfo:
        """Upload a folder's files under `name`. Names and sizes are checked before the first file is sent."""
        name = name.removesuffix("/")
        if not (sizes := await self._transport.work(_sizes_in, folder)):
            raise Invalid(f"the folder {folder} holds no files")
        names = {path: f"{name}/{path.relative_to(folder).as_posix()}" for path in sizes}
        routes = {path: _route(each) for path, each in names.items()}
        largest = max(sizes, key=sizes.__getitem__)
        await self._check_size(str(largest), sizes[largest])
        before = {file.name for file in await self._listed(name) if f"{file.name}/".startswith(f"{name}/")}
        if name in before and not replace:
            raise Conflict(f"{name} is a file of the project; give the folder another name, or replace it (--replace)")
        whole = _Sum(str(folder), sum(sizes.values()), progress)
        for path, size in sizes.items():
            with _local_errors("read", path), path.open("rb") as file:
                last = await self._put(routes[path], file, str(path), whole.show, others)
            whole.done += size
        stale = sorted(before - set(names.values()))
        if replace:
            await self._delete_each(stale, others)
        elif stale:
            _logger.warning(
                "%s/ also keeps %d from before, such as %s; --replace removes those", name, len(stale), stale[0]
            )
        return dataclasses.replace(last, name=f"{name}/", size=whole.size)

    async def _delete_each(self, names: list[str], others: set[str]) -> None:
        for name in names:
            with suppress(NotFound):
                others.add(previous_writer(await self._transport.send("DELETE", _route(name))))


@dataclasses.dataclass
class _Sum:
    """Reports the progress of a folder's files as one total."""

    label: str
    size: int
    progress: _Progress | None
    done: int = 0

    def show(self, _label: str, position: int, _size: int) -> None:
        if self.progress:
            self.progress(self.label, self.done + position, max(self.size, self.done + position))


def previous_writer(response: httpx2.Response) -> str:
    """Return the other user whose file or secret the request replaced or removed, or "" if there is none."""
    return unquote(response.headers.get(PREVIOUS_WRITER, ""))


def places_within(folder: Path, names: list[str]) -> Iterator[Path]:
    """Yield the path in `folder` for each name to download, and create its parent folders.

    Save each file before taking the next path. Raises Invalid if a name or a link leads out of `folder`, or if a file
    would replace one that was saved before it.
    """
    with _local_errors("write", folder):
        for name in names:
            if folder.resolve() not in (folder / name).resolve().parents:
                raise Invalid(f"the file {name} would land outside {folder}")
    saved: dict[tuple[int, int] | None, str] = {}
    for name in names:
        with _local_errors("write", place := folder / name):
            place.parent.mkdir(parents=True, exist_ok=True)
            # Two names can be one file, as on a disk that ignores letter case.
            if other := saved.get(_identity(place)):
                raise Invalid(f"{name} and {other} are one file in {folder}; fetch one of them to another place")
        yield place
        if identity := _identity(place):
            saved[identity] = name


def _identity(path: Path) -> tuple[int, int] | None:
    return ((facts := path.stat()).st_dev, facts.st_ino) if path.is_file() else None


async def save_download(
    transport: Transport, source: str, name: str, path: str | Path, progress: Callable[[str, int, int], None] | None
) -> None:
    """Download the route `source` to the local file `path`. `name` is the label that `progress` gets."""
    async with transport.open(source) as response:
        size = int(response.headers.get("Content-Length", 0))
        with _local_errors("write", path), _replacing(Path(path)) as file:
            async for chunk in response.aiter_bytes():
                await transport.work(file.write, chunk)
                if progress and size:
                    progress(name, response.num_bytes_downloaded, size)


def _route(name: str) -> str:
    check_file_name(name)
    return f"{route('files')}/{quote(name)}"


def _sizes_in(folder: Path) -> dict[Path, int]:
    sizes: dict[Path, int] = {}
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            sizes |= _sizes_in(path)
        elif path.is_file():
            sizes[path] = path.stat().st_size
        else:
            _logger.warning("left out %s, which is neither a file nor a link to one", path)
    return sizes


@contextmanager
def _telling_of_others(before: str, after: str) -> Iterator[set[str]]:
    """Yield a set of user names, and on exit log one warning that names them, even after an error."""
    others: set[str] = set()
    try:
        yield others
    finally:
        if named := ", ".join(sorted(others - {""})):
            _logger.warning("%s %s %s", before, named, after)


def _rewindable(source: str | Path | IO[bytes], stack: ExitStack) -> IO[bytes]:
    """Return `source` as a seekable file, so that a retry can read it again. A pipe is copied to a temporary file."""
    import shutil
    import tempfile

    file = stack.enter_context(Path(source).open("rb")) if isinstance(source, str | Path) else source  # noqa: SIM115
    if file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    return copy


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block succeeds."""
    if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/null, must stay what it is.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    partial = path.with_name(f".raygate-{os.urandom(6).hex()}.part")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _local_errors(verb: str, place: str | Path) -> Iterator[None]:
    """Turn an OSError in the block into Invalid, with the message "cannot VERB PLACE"."""
    try:
        yield
    except OSError as error:
        # A read error names the file, which may be deep in a folder. A write error would name a temporary file.
        culprit = error.filename if verb == "read" and error.filename else place
        raise Invalid(f"cannot {verb} {culprit}: {error.strerror}") from None
