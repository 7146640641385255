"""The naming and zip format of packages, shared so that client and gateway build the same one from the same files."""

import hashlib
import zipfile
from collections.abc import Iterable

MOST_FILES = 100_000
GIT_COMMIT = "git_commit"
"""The key of a job's runtime_env that says which commit its working_dir was at. Ray is not sent it."""
MANIFEST = "manifest"
"""The member of a patch that lists the package's files, each as a line of JSON: [name, executable, id]."""
SMALLEST_BASE = 64 * 2**10
"""The least size of a package that patches build on. Uploading a smaller one is faster than searching it."""


def file_id(digest: str) -> str:
    """Shorten a file's SHA-256 to the id that is sent. A package's name uses whole digests, and so catches a clash."""
    return digest[:16]


def package_name(digest: str) -> str:
    return f"_ray_pkg_{digest[:40]}.zip"


def name_of_files(files: Iterable[tuple[str, bool, str]]) -> str:
    """Return the package name for these files, each given as (name, is executable, SHA-256)."""
    digest = hashlib.sha256()
    for name, executable, content in files:
        digest.update(f"{name}\0{executable}\0{content}\0".encode())
    return package_name(digest.hexdigest())


def zip_member(name: str, executable: bool, size: int) -> zipfile.ZipInfo:
    """Return a zip entry with no time or owner, so that archives are reproducible. A folder's name ends in a slash."""
    member = zipfile.ZipInfo(name)
    member.create_system, member.compress_type, member.file_size = 3, zipfile.ZIP_DEFLATED, size
    member.external_attr = (0o40755 if member.is_dir() else 0o100755 if executable else 0o100644) << 16
    return member
