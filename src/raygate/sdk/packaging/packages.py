"""Turns local files into a package: a name derived from the content, and the bytes to upload."""

import gzip
import hashlib
import json
import lzma
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

from raygate.domain.environments.packages import MANIFEST, MOST_FILES, file_id, name_of_files, package_name, zip_member
from raygate.domain.quantities import format_bytes
from raygate.sdk.errors import Invalid, TooLarge
from raygate.sdk.packaging.folders import Entry, list_folder, problem_with_name

CHUNK = 2**18
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


@dataclass(frozen=True)
class Archive:
    """A zip or a wheel, which is uploaded as it is."""

    path: Path

    def name(self, limit: int) -> str:
        """Return the package's name. Raises TooLarge if the file is over `limit` bytes."""
        size = self.path.stat().st_size
        if size > limit:
            raise TooLarge(f"{self.path} is {format_bytes(size)}, and the gateway's limit is {format_bytes(limit)}")
        # pip reads the version and the platform from a wheel's name.
        return self.path.name if self.path.suffix == ".whl" else _name_of_file(self.path)

    def build(self, limit: int) -> tuple[str, IO[bytes]]:
        """Return the package's name and the open file."""
        return self.name(limit), self.path.open("rb")


@dataclass(frozen=True)
class Tar:
    """A tar archive. It is sent as a zip, which older versions of Ray can unpack too."""

    path: Path
    unpacked_limit: int = 2**30

    def name(self, limit: int) -> str:
        return _name_of_file(self.path)

    def build(self, limit: int) -> tuple[str, IO[bytes]]:
        """Repack the tar as a temporary zip, and return the package's name and that file."""
        try:
            with _temporary_file() as file, zipfile.ZipFile(file, "w") as archive:
                for entry, content in self._members():
                    with archive.open(_zip_member(entry), "w") as compressed:
                        while content and file.tell() <= limit and (chunk := content.read(CHUNK)):
                            compressed.write(chunk)
                    if file.tell() > limit:
                        raise TooLarge(f"as a zip, {self.path} is over the gateway's limit of {format_bytes(limit)}")
        except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
            raise Invalid(f"{self.path} is cut short, corrupt, or not a tar archive; pack it again") from None
        return self.name(limit), file

    def _members(self) -> Iterator[tuple[Entry, IO[bytes] | None]]:
        with self.path.open("rb") as file, tarfile.open(fileobj=file) as tar:
            members: dict[str, tarfile.TarInfo] = {}  # Of two entries with one name, the last wins, as in tar.
            unpacked = 0
            for count, member in enumerate(tar, start=1):
                self._check(member)
                members[str(PurePosixPath(member.name))] = member
                unpacked += member.size
                if unpacked > self.unpacked_limit or count > MOST_FILES:
                    most = f"{format_bytes(self.unpacked_limit)} or {MOST_FILES} files"
                    raise TooLarge(f"{self.path} unpacks to more than {most}; store data with `raygate file put`")
            while tar.fileobj.read(CHUNK) and tar.fileobj.tell() < 2 * self.unpacked_limit:
                pass  # The checksum of a compressed tar is checked only at its very end.
            members.pop(".", None)
            for name, member in sorted(members.items(), key=lambda item: item[1].offset):
                entry = Entry(name + "/" * member.isdir(), self.path, member.size, bool(member.mode & stat.S_IXUSR))
                yield entry, tar.extractfile(member)

    def _check(self, member: tarfile.TarInfo) -> None:
        name = member.name[:200]
        if member.name.startswith("/") or ".." in PurePosixPath(member.name).parts:
            raise Invalid(f"{self.path}: the path {name!r} leaves the archive's folder; pack it with relative paths")
        if not (member.isfile() or member.isdir()):
            raise Invalid(f"{self.path}: {name!r} is a link or a device; pack only files and folders")
        if problem := problem_with_name(member.name):
            raise Invalid(f"{self.path}: {name!r}: {problem}")


@dataclass(frozen=True)
class Files:
    """Files to zip. Times and owners are left out, so the same content always gives the same package."""

    path: Path
    entries: list[Entry]

    @cached_property
    def digests(self) -> list[str]:
        """The SHA-256 of each file. No cache is kept between runs: an edit may keep a file's size and time."""
        return [_read(entry, lambda chunk: None) for entry in self.entries]

    def ids(self) -> list[str]:
        """Return the id by which the gateway knows each file's content."""
        return [file_id(digest) for digest in self.digests]

    def name(self, limit: int) -> str:
        """Return the package's name, from its files' digests and without the cost of compressing them."""
        if sum(entry.size for entry in self.entries) > 10 * limit:
            name, file = self.build(limit)  # It is unlikely to fit, and building stops at the limit.
            file.close()
            return name
        return self._name_from(self.digests)

    def build(self, limit: int) -> tuple[str, IO[bytes]]:
        """Zip the files, and return the package's name and the zip.

        The name is computed from what was zipped, since a file may have changed meanwhile.
        """
        with _temporary_file() as file:
            with zipfile.ZipFile(file, "w") as archive:
                digests = [self._add(archive, entry, file, limit) for entry in self.entries]
            self._check_size(file, limit)
        return self._name_from(digests), file

    def patch(self, missing: Collection[str], limit: int) -> IO[bytes]:
        """Return a zip that holds the manifest, and the content of each file whose id is in `missing`."""
        by_id = dict(zip(self.ids(), self.entries, strict=True))
        lines = ([entry.name, entry.executable, id_] for entry, id_ in zip(self.entries, self.ids(), strict=True))
        manifest = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
        with _temporary_file() as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zip_member(MANIFEST, False, len(manifest)), manifest)
            for id_, entry in by_id.items():
                if id_ in missing:
                    self._add(archive, replace(entry, name=id_ + "/" * entry.name.endswith("/")), file, limit)
        return file

    def _add(self, archive: zipfile.ZipFile, entry: Entry, file: IO[bytes], limit: int) -> str:
        with archive.open(_zip_member(entry), "w") as compressed:

            def write(chunk: bytes) -> None:
                compressed.write(chunk)
                self._check_size(file, limit)

            return _read(entry, write)

    def _name_from(self, digests: list[str]) -> str:
        return name_of_files((e.name, e.executable, digest) for e, digest in zip(self.entries, digests, strict=True))

    def _check_size(self, file: IO[bytes], limit: int) -> None:
        if file.tell() <= limit:
            return
        sizes: Counter[str] = Counter()
        for entry in self.entries:
            sizes["".join(entry.name.partition("/")[:2])] += entry.size
        largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in sizes.most_common(5))
        raise TooLarge(
            f"{self.path} holds {format_bytes(sizes.total())}, and even compressed is over the gateway's limit of "
            f"{format_bytes(limit)}.\nThe largest parts are {largest}; list what the job does not need in .rayignore."
        )


Package = Archive | Tar | Files


def working_dir_package(path: Path, excludes: Sequence[str], include: Sequence[str] = ()) -> Package:
    """Return the package for a working_dir, which is a folder or an archive."""
    if path.is_dir():
        return Files(path, list_folder(path, excludes, include))
    return _archive(path, (".zip",), "working_dir takes a folder")


def module_package(path: Path, excludes: Sequence[str], include: Sequence[str] = ()) -> Package:
    """Return the package for an entry of py_modules. A folder is packed under its own name, to be imported by it."""
    if path.is_dir():
        entries = list_folder(path, excludes, include)
        return Files(path, [replace(entry, name=f"{path.name}/{entry.name}") for entry in entries])
    if path.suffix == ".py":
        return Files(path, [Entry(path.name, path, path.stat().st_size)])
    return _archive(path, (".zip", ".whl"), "py_modules takes a folder, a .py file")


def _archive(path: Path, as_they_are: tuple[str, ...], otherwise: str) -> Package:
    path.stat()  # A missing file is reported as missing, not as one of the wrong kind.
    endings = (*as_they_are, *_TARS)
    if not (path.name.lower().endswith(endings) and path.is_file()):
        raise Invalid(f"cannot send {path}: {otherwise} or an archive ({', '.join(endings)})")
    return Tar(path) if path.name.lower().endswith(_TARS) else Archive(path)


@contextmanager
def _temporary_file() -> Iterator[IO[bytes]]:
    """Yield a temporary file, which stays open for the caller unless the block raises."""
    with ExitStack() as stack:
        yield stack.enter_context(tempfile.TemporaryFile())
        stack.pop_all()


def _zip_member(entry: Entry) -> zipfile.ZipInfo:
    return zip_member(entry.name, entry.executable, entry.size)


def _read(entry: Entry, take: Callable[[bytes], None]) -> str:
    """Pass each chunk of an entry's file to `take`, and return the file's SHA-256."""
    digest = hashlib.sha256()
    if not entry.name.endswith("/"):
        with entry.path.open("rb", buffering=0) as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
                take(chunk)
    return digest.hexdigest()


def _name_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return package_name(hashlib.file_digest(file, "sha256").hexdigest())
