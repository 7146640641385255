"""Starts a command in new namespaces, or changes one mount in those of one that runs.

Three processes result. The first stays outside, where the gateway knows it by its id. The second is process 1 inside,
and the kernel ends all the others with it. The third is the command. Each passes SIGTERM down and its exit code up.
"""

import errno
import json
import os
import resource
import signal
import sys
from typing import Any, NoReturn

from . import files, rights
from .kernel import call, prctl

CANNOT_CONFINE = 125
_MOUNTS, _IPC, _USERS, _PROCESSES = 0x0002_0000, 0x0800_0000, 0x1000_0000, 0x2000_0000
_SIGNAL_AT_PARENTS_END = 1


def main() -> None:
    """Carry out the request in the file whose descriptor is the first argument. The other arguments are the command."""
    with os.fdopen(int(sys.argv[1]), "rb") as file:
        request = json.load(file)
    try:
        if "into" in request:
            _change_mount(**request)
        else:
            _start(request, sys.argv[2:])
    except OSError as error:
        print(f"cannot confine: {error.strerror} {error.filename or ''}", file=sys.stderr, flush=True)
        os._exit(CANNOT_CONFINE)


def _start(request: dict[str, Any], command: list[str]) -> NoReturn:
    _unshare()
    _fork_and_supervise()
    files.stop_propagation()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))  # One for each mount.
    mask = os.umask(0o022)
    files.build(request["mounts"], request["user"])
    os.umask(mask)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    rights.drop_privileges(request["user"])
    prctl(_SIGNAL_AT_PARENTS_END, signal.SIGKILL)  # Only now, since a change of user clears it.
    rights.landlock(request["writable"], request["sockets"], request["closed_ports"], request["unbindable_ports"])
    rights.filter_calls()
    os.chdir(request["folder"])
    if not command:
        os._exit(0)
    _fork_and_supervise()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which a command would inherit.
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)


def _unshare() -> None:
    """Enter new namespaces. Without root, that takes a user namespace, in which we keep our own ids."""
    wanted, uid, gid = _MOUNTS | _IPC | _PROCESSES, os.geteuid(), os.getegid()
    try:
        call("unshare", wanted)
    except PermissionError:
        call("unshare", wanted | _USERS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)


def _fork_and_supervise() -> None:
    """Return in a new child. The parent reaps processes until that child has ended, and then exits as it did."""
    if (child := os.fork()) == 0:
        return
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while (ended := os.wait())[0] != child:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)


def _change_mount(into: int, source: str | None, path: str, user: list[int]) -> None:
    """Mount the machine's folder `source` at `path` in the namespaces of the process `into`, or else hide `path`."""
    users, mounts = (os.open(f"/proc/{into}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt"))
    if os.fstat(users).st_ino != os.stat("/proc/self/ns/user").st_ino:
        call("setns", users, _USERS)
    if source is None:
        call("setns", mounts, _MOUNTS)
        files.hide(path)
        return
    call("unshare", _MOUNTS)  # Only a namespace of our own may be copied from.
    files.stop_propagation()
    if (tree := files.take(files.WRITE, source, user)) is None:
        raise OSError(errno.EACCES, f"{source} cannot be made, or is reached by a link")
    call("setns", mounts, _MOUNTS)
    files.put(tree, path)
