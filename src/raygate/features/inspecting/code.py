"""Fetches the code that a job was sent, and compares two jobs' packages file by file."""

import contextlib
import posixpath
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import AsyncIterator, Collection
from typing import BinaryIO, NamedTuple

from raygate.domain.access.callers import Caller
from raygate.domain.errors import Forbidden, NotFound
from raygate.domain.jobs.differences import NoLines, hunks
from raygate.domain.jobs.inspecting_views import FileChange
from raygate.domain.quantities import format_bytes
from raygate.domain.states import Role
from raygate.services.environments import sent_files
from raygate.services.environments.environments import folder_of
from raygate.services.environments.packages import has_blob, reading_archives
from raygate.services.gateway import Gateway
from raygate.services.job_lookup import find
from raygate.store.content.packages import Package
from raygate.store.db.database import Tx

MOST_FILES = 500
LARGEST_FILE = 2**20
_MOST_READ = 16 * 2**20
_MOST_SHOWN = 2**20
_SECONDS = 5.0


class _File(NamedTuple):
    size: int
    checksum: int
    executable: bool


async def archive_of(gateway: Gateway, caller: Caller, job_id: str) -> tuple[Package, AsyncIterator[bytes]]:
    """Return the job's working directory as it was uploaded."""

    def read(tx: Tx) -> Package:
        job = find(tx, caller, job_id)
        caller.require(Role.MEMBER, "fetch a job's code")
        if job.is_guest:
            raise Forbidden(f"job {job.id} runs a program of project {job.owner}, whose code is not shared")
        if (package := folder_of(tx, job.spec.runtime_env, job.packages)) is None:
            raise NotFound(f"no folder was uploaded for job {job.id}")
        return package

    package = await gateway.db.read(read)
    if not await has_blob(gateway, package):
        raise NotFound("the job's code is missing from the gateway's blob store")
    return package, gateway.blobs.stream(package.blob)


async def compare(
    gateway: Gateway, caller: Caller, before: list[Package], after: list[Package]
) -> tuple[list[FileChange], list[str]]:
    """Return the files that differ between two jobs' packages, and what is left out. Raises MissingBlob."""
    same = {package.digest for package in before} & {package.digest for package in after}
    # One at a time for a project, so that it cannot take all of the threads or the disk.
    async with gateway.build_limits.lock_for(f"comparing for {caller.project}"), contextlib.AsyncExitStack() as stack:

        async def opened(packages: list[Package]) -> list[_Archive]:
            return [
                _Archive(await stack.enter_async_context(sent_files.downloaded(gateway, package)), package.name)
                for package in packages
                if package.digest not in same
            ]

        old, new = await opened(before), await opened(after)
        return await gateway.sandbox.run(
            reading_archives(gateway), caller.project, _compare, old, new, caller.role.covers(Role.MEMBER)
        )


class _Archive:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._is_zip = name.endswith((".zip", ".whl"))

    def files(self) -> dict[str, _File]:
        """Return the size, checksum and mode of each file, by path. A zip lists these, so it is not unpacked."""
        self._file.seek(0)
        if self._is_zip:
            members = (member for member in zipfile.ZipFile(self._file).infolist() if not member.is_dir())
            return {_path(m.filename): _File(m.file_size, m.CRC, _may_run(m.external_attr >> 16)) for m in members}
        found = {}
        with tarfile.open(fileobj=self._file) as tar:
            for member in tar:
                if content := tar.extractfile(member):
                    checksum = 0
                    while chunk := content.read(LARGEST_FILE):
                        checksum = zlib.crc32(chunk, checksum)
                    found[_path(member.name)] = _File(member.size, checksum, _may_run(member.mode))
        return found

    def read(self, sizes: Collection[tuple[str, int]]) -> dict[str, bytes]:
        """Return the content of the files that have these paths and sizes. A path may occur twice, with two sizes."""
        self._file.seek(0)
        if self._is_zip:
            zipped = zipfile.ZipFile(self._file)
            wanted = {_path(m.filename): m for m in zipped.infolist() if (_path(m.filename), m.file_size) in sizes}
            return {path: zipped.read(member) for path, member in wanted.items()}
        with tarfile.open(fileobj=self._file) as tar:
            contents = ((_path(m.name), tar.extractfile(m)) for m in tar if (_path(m.name), m.size) in sizes)
            return {path: content.read() for path, content in contents if content}


def _compare(before: list[_Archive], after: list[_Archive], with_lines: bool) -> tuple[list[FileChange], list[str]]:
    old, new = ({path: file for archive in side for path, file in archive.files().items()} for side in (before, after))
    differing = sorted(path for path in old | new if old.get(path) != new.get(path))
    listed, notes = differing[:MOST_FILES], []
    if len(differing) > MOST_FILES:
        notes.append(f"{len(differing):,} files differ, of which the first {MOST_FILES} are listed")

    why_not, room = {}, _MOST_READ
    for path in listed:
        sizes = [files[path].size for files in (old, new) if path in files]
        if not with_lines:
            why_not[path] = "its lines are shown to members"
        elif max(sizes) > LARGEST_FILE:
            why_not[path] = f"it is larger than {format_bytes(LARGEST_FILE)}"
        elif (room := room - sum(sizes)) < 0:
            why_not[path] = "too much differs to show it all"
    readable = [path for path in listed if path not in why_not]
    old_text, new_text = _contents(before, old, readable), _contents(after, new, readable)

    found, room, deadline = [], _MOST_SHOWN, time.monotonic() + _SECONDS
    for path in listed:
        lines, note = [], why_not.get(path, "")
        try:
            lines = [] if note else hunks(old_text.get(path, b""), new_text.get(path, b""), deadline)
        except NoLines as reason:
            note = str(reason)
        if (size := sum(map(len, lines))) > room:
            lines, size, note = [], 0, "too much differs to show it all"
        room -= size
        change = "added" if path not in old else "removed" if path not in new else "changed"
        if change == "changed" and old[path].executable != new[path].executable and not note:
            note = f"it is {'now' if new[path].executable else 'no longer'} executable"
        found.append(FileChange(path=path, change=change, lines=lines, note=note))
    return found, notes


def _contents(archives: list[_Archive], files: dict[str, _File], paths: list[str]) -> dict[str, bytes]:
    sizes = {(path, files[path].size) for path in paths if path in files}
    return {path: content for archive in archives if sizes for path, content in archive.read(sizes).items()}


def _path(name: str) -> str:
    return posixpath.normpath(name).encode(errors="backslashreplace").decode()


def _may_run(mode: int) -> bool:
    return bool(mode & stat.S_IXUSR)
