"""Builds a zip from members of other zips. They are copied still compressed, since compressing is most of the work."""

import struct
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import BinaryIO

from raygate.domain.environments.packages import zip_member
from raygate.domain.errors import TooLarge
from raygate.domain.quantities import format_bytes

_CHUNK = 2**20
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that lie before the data.


@dataclass(frozen=True, slots=True)
class Part:
    """A member of a zip that has passed `check_archive`."""

    file: BinaryIO
    member: zipfile.ZipInfo


def assemble(target: BinaryIO, files: Iterable[tuple[str, bool, str]], parts: Mapping[str, Part], limit: int) -> None:
    """Write a zip of `files` to `target`. Each is given as (name, is executable, key in `parts`)."""
    members = []
    for name, executable, key in files:
        source = parts[key].member
        member = zip_member(name, executable, source.file_size)
        member.compress_type, member.compress_size, member.CRC = source.compress_type, source.compress_size, source.CRC
        member.header_offset = target.tell()
        _check_size(member.header_offset + member.compress_size, limit)
        target.write(member.FileHeader())
        _copy_data(parts[key], target)
        members.append(member)
    with zipfile.ZipFile(target, "w") as archive:  # On closing, it writes the directory of these members.
        archive.filelist = members
    _check_size(target.tell(), limit)


def _copy_data(part: Part, target: BinaryIO) -> None:
    part.file.seek(part.member.header_offset)
    part.file.seek(sum(_LOCAL_HEADER.unpack(part.file.read(_LOCAL_HEADER.size))), 1)
    left = part.member.compress_size
    while chunk := part.file.read(min(left, _CHUNK)):
        left -= target.write(chunk)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"the package would be over the limit of {format_bytes(limit)}")
