"""Prints a job's packages, one a line. It is sent to clusters, so it keeps to Python 3.9.

They are those installed for the job, and those of the cluster's own that these and the ones in NAMES_VARIABLE need.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from importlib import metadata

from packaging.requirements import Requirement  # Ray needs it too.
from packaging.utils import canonicalize_name

NAMES_VARIABLE = "RAYGATE_REQUIREMENTS"


def packages(names: list[str]) -> list[str]:
    """Return a pinned requirement for each package in this environment or in `names`, and for their dependencies."""
    visible: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions():
        visible.setdefault(canonicalize_name(package.metadata["Name"] or ""), package)
    wanted = [name for name, package in visible.items() if name and str(package.locate_file("")).startswith(sys.prefix)]
    wanted += names
    seen: set[tuple[str, str]] = set()
    while wanted:
        with contextlib.suppress(ValueError, KeyError):  # Not a requirement, or not installed.
            asked = Requirement(wanted.pop())
            name = canonicalize_name(asked.name)
            needs = visible[name].requires or []
            for extra in [extra for extra in {"", *asked.extras} if (name, extra) not in seen]:
                seen.add((name, extra))
                wanted += [need for need in needs if _applies(need, extra)]
    return [_line(name, visible[name]) for name in sorted({name for name, _ in seen})]


def _applies(need: str, extra: str) -> bool:
    marker = Requirement(need).marker
    return marker is None or marker.evaluate({"extra": extra})


def _line(name: str, package: metadata.Distribution) -> str:
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if checkout := origin.get("vcs_info"):
        scheme, _, address = origin["url"].partition("://")
        return f"{name} @ {checkout['vcs']}+{scheme}://{address.rpartition('@')[2]}@{checkout['commit_id']}"
    return f"{name}=={package.version}"


if __name__ == "__main__":
    print("\n".join(packages(os.environ.get(NAMES_VARIABLE, "").split())))
