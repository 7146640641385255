"""Starts a process as a project's OS user, inside a confinement or without one."""

import json
import os
import pwd
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raygate.backends.local.confinement.jail.files import SCRATCH, WRITE
from raygate.backends.local.confinement.view import View
from raygate.backends.local.ports import RESERVED
from raygate.domain.errors import Unavailable

_JAIL = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from jail.main import main; main()"
HOME = Path("/run/raygate/home")
"""Where a confined cluster has its user's home."""


@dataclass(frozen=True, kw_only=True)
class Confinement:
    """All that a confined process may reach."""

    view: View
    sockets: list[Path] = field(default_factory=list)
    """Below these it may connect to the sockets of other processes."""
    ports: Collection[int] | None = None
    """Its own, of those that are reserved for clusters. With None, it has no TCP at all."""
    gateway_port: int = 0


def start(
    command: Sequence[str],
    user: pwd.struct_passwd,
    confinement: Confinement | None,
    *,
    cwd: Path,
    pass_fds: Sequence[int] = (),
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Start the command in a session of its own. The options are those of `Popen`."""
    ids = _ids_to_take(user)
    if confinement is None:
        as_user: dict[str, Any] = {"user": ids[0], "group": ids[1], "extra_groups": ids[2:]} if ids else {}
        return subprocess.Popen(command, cwd=cwd, pass_fds=pass_fds, start_new_session=True, **as_user, **options)
    mounts = confinement.view.mounts()
    writable = [path for kind, path, _ in mounts if kind in (WRITE, SCRATCH)]
    request = {
        "user": ids,
        "folder": str(cwd),
        "mounts": mounts,
        "writable": [*writable, str(HOME.parent), "/dev", "/proc"],
        "sockets": list(map(str, confinement.sockets)),
        "closed_ports": None if confinement.ports is None else sorted(set(RESERVED) - set(confinement.ports)),
        # Or it could answer in the gateway's place during a restart, and collect tokens.
        "unbindable_ports": [confinement.gateway_port] if confinement.gateway_port else [],
    }
    return _start_jail(request, command, pass_fds, **options)


def add_home(pid: int, folder: Path, user: pwd.struct_passwd) -> None:
    """Mount a folder as the home of the confined process that `start` returned."""
    request = {"into": pid, "source": os.path.realpath(folder), "path": str(HOME), "user": _ids_to_take(user)}
    if problem := problem_of(_start_jail(request, (), (), env={}, stderr=subprocess.PIPE)):
        raise Unavailable(f"a cluster cannot be given its user's home: {problem}")


def hide_from(pid: int, path: Path) -> None:
    """Hide a file or folder from the confined process that `start` returned, also after it is renamed."""
    request: dict[str, Any] = {"into": pid, "source": None, "path": os.path.realpath(path), "user": []}
    if problem := problem_of(_start_jail(request, (), (), env={}, stderr=subprocess.PIPE)):
        raise Unavailable(f"{path} cannot be hidden from the jobs that run: {problem}")


def problem_of(process: subprocess.Popen[bytes]) -> str | None:
    """Wait for a process whose errors are piped, and return its last words if it fails."""
    said = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
    return (said.removeprefix("cannot confine: ") or f"exit code {process.returncode}") if process.returncode else None


def _start_jail(
    request: dict[str, Any], command: Sequence[str], pass_fds: Sequence[int], **options: Any
) -> subprocess.Popen[bytes]:
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(json.dumps(request).encode())
        file.seek(0)
        jail = [sys.executable, "-ISc", _JAIL, str(file.fileno()), *command]
        return subprocess.Popen(jail, cwd="/", pass_fds=[file.fileno(), *pass_fds], start_new_session=True, **options)


def _ids_to_take(user: pwd.struct_passwd) -> list[int]:
    """Return the user's id, its group and its other groups, or nothing if it is our own user."""
    is_own = user.pw_uid == os.geteuid()
    return [] if is_own else [user.pw_uid, user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]
