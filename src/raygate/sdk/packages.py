"""Local files as a package: a name that follows from the content, and the bytes to upload."""

import hashlib
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from raygate.domain.quantities import format_bytes
from raygate.sdk.errors import Invalid, TooLarge
from raygate.sdk.folders import Entry, list_folder

CHUNK = 2**18
_ARCHIVES = {".zip": ".zip", ".tar.gz": ".tar.gz", ".tgz": ".tar.gz", ".tar.xz": ".tar.xz"}


@dataclass(frozen=True)
class Archive:
    """A file that is uploaded as it is."""

    path: Path
    ending: str

    def name(self, limit: int) -> str:
        size = self.path.stat().st_size
        if size > limit:
            raise TooLarge(f"{self.path} is {format_bytes(size)}, and the gateway's limit is {format_bytes(limit)}")
        if self.ending == ".whl":
            return self.path.name  # pip reads the version and the platform from it.
        with self.path.open("rb") as file:
            return _package_name(hashlib.file_digest(file, "sha256").hexdigest(), self.ending)

    def build(self, limit: int) -> tuple[str, IO[bytes]]:
        return self.name(limit), self.path.open("rb")


@dataclass(frozen=True)
class Files:
    """Files to zip. Times and owners are left out, so the same content always gives the same package."""

    path: Path
    entries: list[Entry]

    def name(self, limit: int) -> str:
        """Found without compressing, which is most of the work."""
        if sum(entry.size for entry in self.entries) > 10 * limit:
            name, file = self.build(limit)  # It is unlikely to fit, and this stops at the limit.
            file.close()
            return name
        return self._name_from([_read(entry, lambda chunk: None) for entry in self.entries])

    def build(self, limit: int) -> tuple[str, IO[bytes]]:
        """The name is taken again from what is zipped, since a file may have changed meanwhile."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
        try:
            with zipfile.ZipFile(file, "w") as archive:
                digests = [self._add(archive, entry, file, limit) for entry in self.entries]
            self._check_size(file, limit)
        except BaseException:
            file.close()
            raise
        return self._name_from(digests), file

    def _add(self, archive: zipfile.ZipFile, entry: Entry, file: IO[bytes], limit: int) -> str:
        member = zipfile.ZipInfo(entry.name)
        member.create_system, member.compress_type, member.file_size = 3, zipfile.ZIP_DEFLATED, entry.size
        member.external_attr = (0o40755 if member.is_dir() else 0o100755 if entry.executable else 0o100644) << 16
        with archive.open(member, "w") as compressed:

            def write(chunk: bytes) -> None:
                compressed.write(chunk)
                self._check_size(file, limit)

            return _read(entry, write)

    def _name_from(self, digests: list[str]) -> str:
        lines = (f"{e.name}\0{e.executable}\0{digest}\0" for e, digest in zip(self.entries, digests, strict=True))
        return _package_name(hashlib.sha256("".join(lines).encode()).hexdigest(), ".zip")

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


def working_dir_package(path: Path, excludes: Sequence[str]) -> Archive | Files:
    if path.is_dir():
        return Files(path, list_folder(path, excludes))
    return _archive(path, _ARCHIVES, "working_dir takes a folder")


def module_package(path: Path, excludes: Sequence[str]) -> Archive | Files:
    """Ray puts the unpacked package on the import path, so a folder keeps its own name in it."""
    if path.is_dir():
        return Files(path, [replace(entry, name=f"{path.name}/{entry.name}") for entry in list_folder(path, excludes)])
    if path.suffix == ".py":
        return Files(path, [Entry(path.name, path, path.stat().st_size)])
    return _archive(path, _ARCHIVES | {".whl": ".whl"}, "py_modules takes a folder, a .py file")


def _archive(path: Path, endings: dict[str, str], otherwise: str) -> Archive:
    path.stat()  # A missing file is reported as missing, not as one of the wrong kind.
    for given, ending in endings.items():
        if path.name.lower().endswith(given) and path.is_file():
            return Archive(path, ending)
    raise Invalid(f"cannot send {path}: {otherwise} or an archive ({', '.join(endings)})")


def _read(entry: Entry, take: Callable[[bytes], None]) -> str:
    digest = hashlib.sha256()
    if not entry.name.endswith("/"):
        with entry.path.open("rb") as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
                take(chunk)
    return digest.hexdigest()


def _package_name(digest: str, ending: str) -> str:
    return f"_ray_pkg_{digest[:40]}{ending}"
