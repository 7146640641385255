"""Finds the Git commit that a folder is at."""

import os
import subprocess
from pathlib import Path

_SECONDS = 5
_COMMIT = "# branch.oid "
# A repository's own settings could otherwise name a program for `status` to run.
_STATUS = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "status.relativePaths=true", "status"]
_OPTIONS = ["--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal", "--ignored=matching"]


def commit_of(folder: Path) -> str | None:
    """Return the hash of the folder's Git commit, with `-dirty` added if the folder differs from it.

    Returns None if git is missing or slow, or if no commit contains the folder.
    """
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    variables = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        done = subprocess.run(
            [*_STATUS, *_OPTIONS, "--", "."],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.removeprefix(_COMMIT) for line in lines if line.startswith(_COMMIT)), "(initial)")
    if commit == "(initial)" or any(line.startswith(("! ./", "! ../")) for line in lines):
        return None
    return commit + "-dirty" * any(not line.startswith(("#", "!")) for line in lines)
