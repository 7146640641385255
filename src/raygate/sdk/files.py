"""A project's files: inputs and outputs that are too large for JSON."""

import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from raygate.domain.quantities import format_bytes
from raygate.domain.views import FileInfo, Identity
from raygate.sdk.blocking import call, stream
from raygate.sdk.decoding import decode
from raygate.sdk.errors import Invalid, TooLarge
from raygate.sdk.link import Link, route


class FileCalls:
    _link: Link

    @stream
    async def files(self, prefix: str = "", *, limit: int | None = None) -> AsyncIterator[FileInfo]:
        """The files whose names start with `prefix`, in order of name."""
        async for info in self._link.pages(FileInfo, route("files"), limit, prefix=prefix or None):
            yield info

    @call
    async def put_file(
        self, name: str, source: str | Path | IO[bytes], *, progress: Callable[[str, int, int], None] | None = None
    ) -> FileInfo:
        """Store a local file, or all that an open one holds, as `name`. It replaces a file of that name."""
        from raygate.sdk.uploads import send_file

        path = _route(name)
        label = str(source) if isinstance(source, str | Path) else f"the content of {name}"
        with _local_errors("read", label), ExitStack() as stack:
            file = await self._link.work(_rewindable, source, stack)
            limit = (await self._link.ask(Identity, "GET", route("me"))).max_file_size
            if (size := file.seek(0, os.SEEK_END)) > limit:
                raise TooLarge(f"{label} is {format_bytes(size)}, and the gateway's limit is {format_bytes(limit)}")
            return decode(FileInfo, (await send_file(self._link, path, file, label, progress)).json())

    @call
    async def get_file(
        self, name: str, path: str | Path, *, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        """Save a file at `path`, which is replaced only once all of it has arrived."""
        await save_download(self._link, _route(name), name, path, progress)

    @stream
    async def read_file(self, name: str) -> AsyncIterator[bytes]:
        """A file's bytes, in pieces."""
        async with self._link.open(_route(name)) as response:
            async for chunk in response.aiter_bytes():
                yield chunk

    @call
    async def delete_file(self, name: str) -> None:
        await self._link.send("DELETE", _route(name))


async def save_download(
    link: Link, source: str, name: str, path: str | Path, progress: Callable[[str, int, int], None] | None
) -> None:
    """Save what the route `source` answers. `name` is for `progress`."""
    async with link.open(source) as response:
        size = int(response.headers.get("Content-Length", 0))
        with _local_errors("write", path), _replacing(Path(path)) as file:
            async for chunk in response.aiter_bytes():
                await link.work(file.write, chunk)
                if progress and size:
                    progress(name, response.num_bytes_downloaded, size)


def _route(name: str) -> str:
    try:
        return route("files", *name.split("/"))
    except Invalid:
        raise Invalid(f"{name[:100]!r} is not a valid name for a file; write it like data/train.csv") from None


def _rewindable(source: str | Path | IO[bytes], stack: ExitStack) -> IO[bytes]:
    """Give a file that can be read again for a retry. A pipe is copied to a temporary file first."""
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
    try:
        yield
    except OSError as error:
        raise Invalid(f"cannot {verb} {place}: {error.strerror}") from None
