"""Encodes a package's index: a blob that lists the id and size of each of its files, in the zip's order."""

import struct
from collections.abc import Iterable, Iterator

from raygate.domain.environments.packages import file_id
from raygate.services.environments.archives import ArchiveEntry

_RECORD = struct.Struct("<8sQ")


def encode(members: Iterable[ArchiveEntry]) -> bytes:
    return b"".join(_RECORD.pack(bytes.fromhex(file_id(member.digest)), member.size) for member in members)


def decode(index: bytes) -> Iterator[tuple[str, int]]:
    """Yield each member's id and size. Damage is not detected here: a package made from a bad index fails its check."""
    whole = index[: len(index) - len(index) % _RECORD.size]
    return ((id_.hex(), size) for id_, size in _RECORD.iter_unpack(whole))
