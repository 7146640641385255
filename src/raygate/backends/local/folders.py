"""Says where a project's lasting folders lie on the gateway's machine."""

import hashlib
import os
import pwd
import re
from dataclasses import dataclass
from pathlib import Path

from raygate.domain.errors import Unavailable


def os_user(run_as: str | None) -> pwd.struct_passwd:
    """Return the OS user of a project's clusters. Raises Unavailable if the gateway cannot act as that user."""
    if run_as is None:
        # A container may run under an id that has no entry, and HOME beats the entry where there is one.
        name = os.environ.get("USER", str(os.geteuid()))
        return pwd.struct_passwd((name, "", os.geteuid(), os.getegid(), "", str(Path.home()), "/bin/sh"))
    try:
        user = pwd.getpwnam(run_as)
    except KeyError:
        raise Unavailable(f"the project's run_as user {run_as!r} does not exist on the gateway's machine") from None
    if os.geteuid() not in (0, user.pw_uid):
        raise Unavailable(f"to run clusters as {run_as!r}, the gateway must run as root")
    return user


@dataclass(frozen=True)
class ProjectFolders:
    """The folders of one project: in the data folder or, since a `run_as` user cannot enter that, in its home."""

    data_dir: Path
    project: str
    run_as: str | None
    apart: bool = False
    """Whether these are an operator's own caches, whose unconfined jobs must not run what a confined job wrote."""

    @property
    def base(self) -> Path:
        """The data folder or the `run_as` user's home, which no job can replace. A system user's may not exist."""
        return Path(os_user(self.run_as).pw_dir) if self.run_as else self.data_dir

    @property
    def of_all_projects(self) -> tuple[Path, Path]:
        """The folder of all projects' caches, and the folder of all projects' storage and homes."""
        base = self.base
        return (base / ".cache/raygate", base / ".local/share/raygate") if self.run_as else (base / "caches", base)

    @property
    def caches(self) -> Path:
        return self.of_all_projects[0] / (f"{self.project}.own" if self.apart else self.project)

    @property
    def storage(self) -> Path:
        return self.of_all_projects[1] / "storage" / self.project

    def home(self, user: str | None, guest: str | None) -> Path:
        """Return the home folder for a user's jobs, or with None for all members'. Each `guest` project has its own."""
        digest = hashlib.sha256(repr((user, guest)).encode()).hexdigest()[:16]
        name = re.sub(r"[^A-Za-z0-9@._-]", "_", user or "all")[:60]
        return self.of_all_projects[1] / "homes" / self.project / f"{name}-{digest}"
