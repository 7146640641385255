"""What the client and the gateway agree on, so that both make the same package of the same files."""

import hashlib
import zipfile
from collections.abc import Iterable

MOST_FILES = 100_000
MANIFEST = "manifest"
"""The member of a patch that lists the package's files, each as a line of JSON: [name, executable, id]."""
SMALLEST_BASE = 64 * 2**10
"""A smaller package is sent again sooner than it is searched."""


def file_id(digest: str) -> str:
    """Short, since one is sent for each file. A package's name covers the whole digests, and so catches a clash."""
    return digest[:16]


def package_name(digest: str) -> str:
    return f"_ray_pkg_{digest[:40]}.zip"


def name_of_files(files: Iterable[tuple[str, bool, str]]) -> str:
    """Each file is its name, whether it is executable, and its SHA-256."""
    digest = hashlib.sha256()
    for name, executable, content in files:
        digest.update(f"{name}\0{executable}\0{content}\0".encode())
    return package_name(digest.hexdigest())


def zip_member(name: str, executable: bool, size: int) -> zipfile.ZipInfo:
    """Without a time or an owner. A folder's name ends in a slash."""
    member = zipfile.ZipInfo(name)
    member.create_system, member.compress_type, member.file_size = 3, zipfile.ZIP_DEFLATED, size
    member.external_attr = (0o40755 if member.is_dir() else 0o100755 if executable else 0o100644) << 16
    return member
