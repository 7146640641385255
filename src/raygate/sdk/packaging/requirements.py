"""Reads requirements files into the list of lines that Ray takes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from raygate.domain.environments.requirements import anchor, logical_lines
from raygate.domain.text_files import decode
from raygate.sdk.errors import Invalid

_LOCAL_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)(?!.*(?:://|\$\{))(.+)")


def expand_requirements(given: Iterable[str], working_dir: object) -> list[str]:
    """Return a list of requirements, with each item that names a requirements file replaced by that file's lines."""
    requirements = []
    for item in given:
        is_file = item.lower().endswith((".txt", ".in", ".lock")) and "://" not in item and not item.startswith("-")
        requirements += read_requirements(Path(item), working_dir) if is_file else [item]
    return requirements


def read_requirements(path: Path, working_dir: object = None) -> list[str]:
    """Return a requirements file's lines, without comments, with continued lines joined and `-r` files read in."""
    is_folder = isinstance(working_dir, str | Path) and os.path.isdir(os.path.expanduser(working_dir))  # noqa: PTH111, PTH112
    return _read(path, Path(str(working_dir)).expanduser() if is_folder else path.parent, set())


def _read(path: Path, root: Path, seen: set[Path]) -> list[str]:
    if path.resolve() in seen:
        return []
    seen.add(path.resolve())
    if len(seen) > 100:
        raise Invalid(f"{path}: more than 100 requirements files include one another")
    beside = os.path.relpath(path.parent.resolve(), root.resolve())
    requirements = []
    for line in logical_lines(decode(path.read_bytes(), str(path)).splitlines()):
        if included := _LOCAL_INCLUDE.fullmatch(line):
            requirements += _read(path.parent / included[1].strip("\"'"), root, seen)
        else:
            # The gateway resolves paths from the working directory, but pip resolves some from the file's folder.
            moved = anchor(line, beside)[0]
            requirements.append(line if moved == anchor(line)[0] else moved)
    return requirements
