"""Builds a package from a patch and its bases. This runs in the sandbox, so it imports little."""

import hashlib
import zipfile
from collections.abc import Iterable, Sequence
from typing import Annotated, BinaryIO, NamedTuple

from pydantic import Field, StrictBool, TypeAdapter, ValidationError

from raygate.domain.environments.packages import MANIFEST, MOST_FILES, file_id, name_of_files
from raygate.domain.errors import Conflict, Invalid, TooLarge
from raygate.domain.quantities import format_bytes
from raygate.services.environments import package_index
from raygate.services.environments.archives import ArchiveEntry, check_archive
from raygate.services.environments.assembly import Part, assemble

MANIFEST_LIMIT = 16 * 2**20
WHOLE = "upload the whole package"
_LONGEST_LINE = 32 * 2**10

FileId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
_File = tuple[Annotated[str, Field(pattern=r"^[^\x00]+$")], StrictBool, FileId]
_file_json: TypeAdapter[_File] = TypeAdapter(_File)


class Built(NamedTuple):
    size: int
    digest: str
    members: list[ArchiveEntry]


def build(
    target: BinaryIO,
    name: str,
    patch: BinaryIO,
    bases: Sequence[tuple[BinaryIO, bytes]],
    limit: int,
    unpacked_limit: int,
) -> Built:
    """Write the package to `target`, and check it like a whole upload. Each base comes with its index."""
    files, parts = _read_patch(patch, unpacked_limit)
    missing = {id_ for _, _, id_ in files} - parts.keys()
    for file, index in bases:
        parts |= _parts(file, (id_ for id_, _ in package_index.decode(index)), missing)
        missing -= parts.keys()
    if missing:
        raise Conflict(f"neither the patch nor its bases hold the file with the id {min(missing)}; {WHOLE}")
    assemble(target, files, parts, limit)
    parts.clear()
    return _verified(target, name, files, unpacked_limit)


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
        raise TooLarge(f"the manifest is over the limit of {format_bytes(MANIFEST_LIMIT)}; {WHOLE}")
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


def _verified(file: BinaryIO, name: str, files: list[_File], unpacked_limit: int) -> Built:
    """Check an assembled archive, and that its files' paths, modes and digests give the package name `name`."""
    size = file.tell()
    members = check_archive(file, "package.zip", unpacked_limit)
    found = ((path, executable, member.digest) for (path, executable, _), member in zip(files, members, strict=True))
    if name_of_files(found) != name:
        raise Conflict(f"the files do not give the package's name; {WHOLE}")
    file.seek(0)
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return Built(size, digest.hexdigest(), members)
