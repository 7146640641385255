"""Small inputs that take much work."""

import bz2
import re
import struct
import zipfile

from tests.support.packages import zip_of

SLOW_SCHEMA = {"properties": {"items": {"items": {"enum": list(range(10_000))}}}}


def swelling_zip(mib):
    """A few hundred bytes that say they hold one, and hold so many MiB."""
    packer = bz2.BZ2Compressor(9)
    packed = b"".join(packer.compress(bytes(2**20)) for _ in range(mib)) + packer.flush()
    content = bytearray(zip_of({"a": packed}, zipfile.ZIP_STORED))
    for header, method_at in ((0, 8), (content.rindex(b"PK\1\2"), 10)):
        struct.pack_into("<H", content, header + method_at, zipfile.ZIP_BZIP2)
        struct.pack_into("<I", content, header + method_at + 14, 1)
    return bytes(content)


def crowded_zip():
    """Its directory lists one empty file 900,000 times."""
    start, entry, end = re.split(rb"(?=PK\x01\x02|PK\x05\x06)", zip_of({"a": ""}))
    return start + entry * 900_000 + end[:12] + struct.pack("<I", len(entry) * 900_000) + end[16:]
