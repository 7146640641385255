"""Checks an uploaded archive without unpacking it."""

import gzip
import hashlib
import io
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO, Any, BinaryIO, NamedTuple

from raygate.domain.environments.packages import MOST_FILES
from raygate.domain.errors import Invalid, TooLarge
from raygate.domain.quantities import format_bytes

_CHUNK = 2**20
_CORRUPT = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,  # An encrypted member, or a compression that Python lacks.
    ValueError,
)


class ArchiveEntry(NamedTuple):
    """A file or folder in a checked archive."""

    digest: str
    """The SHA-256 of its content."""
    size: int
    path: str


def check_archive(file: BinaryIO, name: str, unpacked_limit: int) -> list[ArchiveEntry]:
    """Read an archive through, and return its entries in their order.

    Raises Invalid if it is corrupt, or has links or paths that leave its folder. Raises TooLarge if it unpacks to more
    than the limit, or has too many files.
    """
    members = _zip_members(file) if name.endswith((".zip", ".whl")) else _tar_members(file, name)
    unpacked, checked = 0, []
    try:
        for count, (path, size, content) in enumerate(members, start=1):
            if PureWindowsPath(path).anchor or ".." in PurePosixPath(path.replace("\\", "/")).parts:
                raise Invalid(f"the archive's path {path[:200]!r} leaves its folder")
            unpacked += size
            if unpacked > unpacked_limit:
                raise TooLarge(f"the archive unpacks to more than the limit of {format_bytes(unpacked_limit)}")
            if count > MOST_FILES:
                raise TooLarge(f"the archive holds more than the limit of {MOST_FILES} files")
            # Reading it through is what checks its checksum. Neither library reads past the stated size.
            digest = hashlib.sha256()
            while content and (chunk := content.read(_CHUNK)):
                digest.update(chunk)
            checked.append(ArchiveEntry(digest.hexdigest(), size, str(PurePosixPath(path))))
    except _CORRUPT as error:
        raise Invalid(f"the archive is corrupt, or not what its name says ({str(error)[:200]})") from None
    return checked


def _zip_members(file: BinaryIO) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                raise _not_a_file(member.filename)
            with archive.open(member) as content:
                yield member.filename, member.file_size, content


def _tar_members(file: BinaryIO, name: str) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    decompress: Any = lzma.open if name.endswith(".xz") else gzip.open
    with _SmallReads(decompress(file)) as content:
        with tarfile.open(fileobj=content, mode="r:") as archive:
            for member in archive:
                if not (member.isfile() or member.isdir()):
                    raise _not_a_file(member.name)
                yield member.name, member.size, archive.extractfile(member)
        # The one checksum is at the very end, after the padding.
        if len(content.read(_CHUNK)) == _CHUNK:
            raise ValueError("there is more after its end")


class _SmallReads(io.BufferedReader):
    """Refuses large reads, since tarfile reads a header into memory whole, however large it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > _CHUNK:
            raise ValueError("a header is too large")
        return super().read(size)


def _not_a_file(path: str) -> Invalid:
    return Invalid(f"{path[:200]!r} in the archive is a link or a device; pack only files and folders")
