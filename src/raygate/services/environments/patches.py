"""Uploading only the files that a project lacks. The rest come from its earlier packages, the patch's bases."""

import asyncio
import contextlib
import hashlib
import zipfile
from collections.abc import AsyncIterable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, BinaryIO

from pydantic import Field, StrictBool, TypeAdapter, ValidationError

from raygate.blobs.base import MissingBlob
from raygate.domain.callers import Caller
from raygate.domain.environments.packages import MANIFEST, MOST_FILES, SMALLEST_BASE, file_id, name_of_files
from raygate.domain.errors import Conflict, Invalid, TooLarge
from raygate.domain.model import Model, describe_errors
from raygate.domain.quantities import format_bytes
from raygate.domain.states import Role
from raygate.services.environments import package_index
from raygate.services.environments.archives import Member, check_archive
from raygate.services.environments.assembly import Part, assemble
from raygate.services.environments.packages import Upload, has_blob, received, scratch_file, store
from raygate.services.gateway import Gateway
from raygate.store import packages

SEARCH_LIMIT = 2 * 2**20
MANIFEST_LIMIT = 16 * 2**20
MOST_BASES = 4
_SEARCHED = 32
_LONGEST_LINE = 32 * 2**10
_LEAST_SHARE = 0.001  # A base is fetched whole, which a few of its bytes are not worth.
_WHOLE = "upload the whole package"

_FileId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
_File = tuple[Annotated[str, Field(pattern=r"^[^\x00]+$")], StrictBool, _FileId]
_file_json: TypeAdapter[_File] = TypeAdapter(_File)


class _Search(Model):
    files: list[_FileId] = Field([], max_length=MOST_FILES, fail_fast=True)


@dataclass(frozen=True)
class Found:
    bases: list[str]
    """The packages to name with the patch."""
    missing: list[str]
    """The ids of the files that they lack."""


async def search(gateway: Gateway, caller: Caller, content: AsyncIterable[bytes]) -> Found:
    """Choose the earlier packages that hold most of the listed files, and say which files they lack."""
    caller.require(Role.MEMBER, "upload packages")
    missing = await asyncio.to_thread(_wanted, b"".join([chunk async for chunk in content]))
    recent = await gateway.db.read(packages.recent_zips, caller.project, SMALLEST_BASE, _SEARCHED)
    indexes = dict(zip(recent, await asyncio.gather(*(_index(gateway, each) for each in recent)), strict=True))
    bases: list[str] = []
    while len(bases) < MOST_BASES and (best := await asyncio.to_thread(_best_base, indexes, missing)):
        package, held = best
        del indexes[package]
        latest = await gateway.db.read(packages.latest, caller.project, package.name)
        if latest and latest.key == package.key and await has_blob(gateway, package):
            bases.append(package.name)
            missing -= held
    return Found(bases, list(missing))


async def put(gateway: Gateway, caller: Caller, name: str, bases: Sequence[str], content: AsyncIterable[bytes]) -> None:
    """Assemble a package from a patch and its bases, check it like a whole upload, and store it."""
    caller.require(Role.MEMBER, "upload packages")
    limits = gateway.config.limits
    async with contextlib.AsyncExitStack() as stack:
        patch = await stack.enter_async_context(received(gateway, content))
        files, parts = await asyncio.to_thread(_read_patch, patch.file, limits.unpacked_size)
        missing = {id_ for _, _, id_ in files} - parts.keys()
        for base in bases:
            file, index = await _fetch(gateway, caller.project, base, stack)
            parts |= await asyncio.to_thread(_parts, file, (id_ for id_, _ in package_index.decode(index)), missing)
            missing -= parts.keys()
        if missing:
            raise Conflict(f"neither the patch nor its bases hold the file with the id {min(missing)}; {_WHOLE}")
        target = stack.enter_context(scratch_file(gateway))
        await asyncio.to_thread(assemble, target, files, parts, limits.package_size)
        upload, members = await asyncio.to_thread(_verified, target, name, files, limits.unpacked_size)
        await store(gateway, caller.project, name, upload, members)


def _wanted(body: bytes) -> set[str]:
    try:
        return set(_Search.model_validate_json(body).files)
    except ValidationError as error:
        raise Invalid(describe_errors(error.errors())) from None


async def _index(gateway: Gateway, package: packages.Package) -> bytes:
    """Return a package's index of files, or no bytes if it has none."""
    try:
        return await gateway.blobs.get(package.index_blob)
    except MissingBlob:
        return b""


def _best_base(indexes: dict[packages.Package, bytes], missing: set[str]) -> tuple[packages.Package, set[str]] | None:
    """The package that holds the most bytes of the missing files, and their ids."""
    best, most = None, 0
    for package, index in indexes.items():
        sizes = {id_: size for id_, size in package_index.decode(index) if id_ in missing}
        if (saved := sum(sizes.values())) > max(most, package.size * _LEAST_SHARE):
            best, most = (package, set(sizes)), saved
    return best


async def _fetch(gateway: Gateway, project: str, name: str, stack: contextlib.AsyncExitStack) -> tuple[BinaryIO, bytes]:
    """A base's content, in a file that lasts as long as `stack`, and its index."""
    package = await gateway.db.read(packages.latest, project, name)
    if package and (index := await _index(gateway, package)):
        with contextlib.suppress(MissingBlob):
            copy = await stack.enter_async_context(received(gateway, gateway.blobs.stream(package.blob)))
            if copy.digest == package.digest:
                return copy.file, index
    raise Conflict(f"this project has no package {name} that can be a base; {_WHOLE}")


def _parts(file: BinaryIO, ids: Iterable[str], wanted: set[str]) -> dict[str, Part]:
    """Return the zip's members whose ids are `wanted`, by id. `ids` lists all members' ids in order."""
    with zipfile.ZipFile(file) as archive:
        return {id_: Part(file, member) for id_, member in zip(ids, archive.infolist(), strict=False) if id_ in wanted}


def _read_patch(file: BinaryIO, unpacked_limit: int) -> tuple[list[_File], dict[str, Part]]:
    """Return the files that a patch's manifest lists, and by id those whose content is in the patch."""
    members = check_archive(file, "patch.zip", unpacked_limit + MANIFEST_LIMIT)
    with zipfile.ZipFile(file) as archive:
        files = _read_manifest(archive)
    return files, _parts(file, (file_id(member.digest) for member in members), {id_ for _, _, id_ in files})


def _read_manifest(archive: zipfile.ZipFile) -> list[_File]:
    if MANIFEST not in archive.namelist():
        raise Invalid(f"a patch lists the package's files in a member named {MANIFEST!r}, and this one has none")
    if archive.getinfo(MANIFEST).file_size > MANIFEST_LIMIT:
        raise TooLarge(f"the manifest is over the limit of {format_bytes(MANIFEST_LIMIT)}; {_WHOLE}")
    files: list[_File] = []
    with archive.open(MANIFEST) as manifest:
        while line := manifest.readline(_LONGEST_LINE):
            if len(files) == MOST_FILES:
                raise TooLarge(f"the manifest lists more than the limit of {MOST_FILES} files")
            try:
                files.append(_file_json.validate_json(line))
            except ValidationError:
                shape = f"[name, executable, id] in JSON, of up to {format_bytes(_LONGEST_LINE)}"
                raise Invalid(f"line {len(files) + 1} of the manifest is not {shape}") from None
    return files


def _verified(file: BinaryIO, name: str, files: list[_File], unpacked_limit: int) -> tuple[Upload, list[Member]]:
    """Check an assembled archive, and that its files' paths, modes and digests give the package name `name`."""
    size = file.tell()
    members = check_archive(file, "package.zip", unpacked_limit)
    found = ((path, executable, member.digest) for (path, executable, _), member in zip(files, members, strict=True))
    if name_of_files(found) != name:
        raise Conflict(f"the files do not give the package's name; {_WHOLE}")
    file.seek(0)
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return Upload(file, size, digest.hexdigest()), members
