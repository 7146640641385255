"""A requirements file as the list that Ray takes."""

import re
from pathlib import Path

from raygate.sdk.errors import Invalid
from raygate.sdk.folders import read_lines

_COMMENT = re.compile(r"(^|\s)#.*")
_LOCAL_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)(?!.*(?:://|\$\{))(.+)")


def read_requirements(path: Path) -> list[str]:
    """Without comments, with continued lines joined, and with the files that `-r` names read in."""
    return _read(path, set())


def _read(path: Path, seen: set[Path]) -> list[str]:
    if path.resolve() in seen:
        return []
    seen.add(path.resolve())
    if len(seen) > 100:
        raise Invalid(f"{path}: more than 100 requirements files include one another")
    text = "\n".join(_COMMENT.sub("", line) for line in read_lines(path)) + "\n"
    requirements = []
    for line in text.replace("\\\n", "").split("\n"):
        if included := _LOCAL_INCLUDE.fullmatch(line.strip()):
            requirements += _read(path.parent / included[1].strip("\"'"), seen)
        elif line.strip():
            requirements.append(" ".join(line.split()))
    return requirements
