"""Builds the file system that a confined command sees, in a mount namespace of its own."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterator

from .kernel import call

HIDE, SCRATCH, READ, WRITE, LINK = "hide", "scratch", "read", "write", "link"
Mount = tuple[str, str, str]
"""What to do, at which path, and with which of the machine's own."""

_AT_CWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_CLONE_TREE, _MOVE_FROM_DESCRIPTOR = 1, 4
_READ_ONLY = struct.pack("4Q", 1, 0, 0, 0)
_NO_SUID, _BIND, _RECURSIVE, _SLAVE = 2, 1 << 12, 1 << 14, 1 << 19


def stop_propagation() -> None:
    """Keep our mounts from the machine. Its own still arrive here, as an automounter needs."""
    call("mount", None, "/", None, _RECURSIVE | _SLAVE, None)


def build(mounts: list[Mount], user: list[int]) -> None:
    """Make the whole machine read-only, and carry out the mounts in their order."""
    trees = {(kind, source): take(kind, source, user) for kind, _, source in mounts if kind in (READ, WRITE)}
    shared_memory = os.statvfs("/dev/shm" if os.path.isdir("/dev/shm") else "/dev")
    _make_read_only(_AT_CWD, "/", _AT_RECURSIVE)
    for kind, path, source in mounts:
        if kind in (HIDE, SCRATCH):
            _mount_new("tmpfs", path, "mode=755" if kind == HIDE else "mode=1777")
        elif kind == LINK:
            with contextlib.suppress(OSError):  # Where its folder is not hidden, it is there already.
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(source, path)
        elif (tree := trees.pop((kind, source))) is not None:
            put(tree, path)
    _mount_new("tmpfs", "/dev/shm", f"mode=1777,size={shared_memory.f_blocks * shared_memory.f_frsize}")
    _mount_new("devpts", "/dev/pts", "ptmxmode=666")
    for path in (path for kind, path, _ in mounts if kind == HIDE):
        _make_read_only(_AT_CWD, path, 0)
    _mount_proc()


def take(kind: str, source: str, user: list[int]) -> int | None:
    """Return a detached copy of the mounts at `source`, or None if `user` cannot reach it or a link leads there."""
    try:
        with _acting_as(user):
            if kind == WRITE and not os.path.lexists(source):
                os.makedirs(source, 0o700, exist_ok=True)
            found = os.open(source, os.O_PATH)
    except OSError:
        return None
    try:
        if os.readlink(f"/proc/self/fd/{found}") != source:
            return None
        tree = call("open_tree", found, "", _CLONE_TREE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE)
    finally:
        os.close(found)
    if kind == READ:
        _make_read_only(tree, "", _AT_EMPTY_PATH | _AT_RECURSIVE)
    return tree


def put(tree: int, path: str) -> None:
    """Mount at `path` what `take` returned."""
    if stat.S_ISDIR(os.fstat(tree).st_mode):
        os.makedirs(path, exist_ok=True)
    elif not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_CREAT))
    call("move_mount", tree, "", _AT_CWD, path, _MOVE_FROM_DESCRIPTOR)
    os.close(tree)


def hide(path: str) -> None:
    """Cover a folder or a file, if it is in sight."""
    if os.path.isdir(path):
        _mount_new("tmpfs", path, "mode=0")
        _make_read_only(_AT_CWD, path, 0)
    elif os.path.exists(path):
        call("mount", "/dev/null", path, None, _BIND, None)


def _mount_new(file_system: str, path: str, options: str | None) -> None:
    os.makedirs(path, exist_ok=True)
    call("mount", file_system, path, file_system, _NO_SUID, options)


def _make_read_only(at: int, path: str, flags: int) -> None:
    call("mount_setattr", at, path, flags, _READ_ONLY, len(_READ_ONLY))


def _mount_proc() -> None:
    """Show only our own processes. Root may write the kernel's settings without any capability, so lock those."""
    _mount_new("proc", "/proc", None)
    for entry in list(os.scandir("/proc")):
        if not (entry.name.isdigit() or entry.is_symlink()) and (tree := take(READ, entry.path, [])) is not None:
            put(tree, entry.path)


@contextlib.contextmanager
def _acting_as(user: list[int]) -> Iterator[None]:
    """Reach files with that user's rights alone, so that a mount shows it nothing that it could not reach."""
    if not user:
        yield
        return
    uid, gid, *groups = user
    os.setgroups(groups)
    os.setegid(gid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
