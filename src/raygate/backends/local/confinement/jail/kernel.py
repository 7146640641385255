"""Calls the parts of Linux that Python's standard library lacks."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

# Calls added since Linux 5.1 have one number on every architecture.
_NUMBERS = {
    "open_tree": 428,
    "move_mount": 429,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}


def call(name: str, *arguments: int | str | bytes | None) -> int:
    """Make a system call by its name, and return its result. Raises OSError if it fails."""
    values = [
        ctypes.c_long(each) if isinstance(each, int) else os.fsencode(each) if each is not None else None
        for each in arguments
    ]
    number = _NUMBERS.get(name)
    result: int = _libc.syscall(ctypes.c_long(number), *values) if number else getattr(_libc, name)(*values)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)
