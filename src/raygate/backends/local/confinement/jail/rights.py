"""Gives up for good what namespaces leave open: capabilities, ports, the machine's sockets, and some system calls."""

import contextlib
import ctypes
import errno
import os
import socket
import stat
import struct

from .kernel import call, prctl

_NO_NEW_PRIVILEGES, _DROP_FROM_BOUNDING_SET, _SET_SECCOMP, _FILTER = 38, 24, 22, 2
_CAPABILITIES_VERSION, _MOST_CAPABILITIES = 0x20080522, 64
_TRACE = 19  # CAP_SYS_PTRACE, for stacks. Landlock holds it to the cluster's own processes.

_WITH_PORTS, _WITH_SCOPES, _WITH_SOCKET_FILES = 4, 6, 9  # Versions of Landlock.
_CHANGE_FILE = 1 << 1 | 1 << 14
_CHANGE_FOLDER = _CHANGE_FILE | sum(1 << bit for bit in range(4, 14))
_CONNECT_TO_SOCKET_FILE = 1 << 16
_BIND, _CONNECT = 1, 2
_ABSTRACT_SOCKETS_AND_SIGNALS = 3
_PATH_RULE, _PORT_RULE = 1, 2

# By machine: its audit code, then socket, sendto, sendmsg, sendmmsg, and the three calls of the kernel's keyrings.
_CALLS = {
    "x86_64": (0xC000003E, 41, 44, 46, 307, 248, 249, 250),
    "aarch64": (0xC00000B7, 198, 206, 211, 269, 217, 218, 219),
}
# By machine: the calls of the families of chmod, open and mknod, each with the place of its mode.
_SETTING_A_MODE = {
    "x86_64": {90: 1, 91: 1, 268: 2, 452: 2, 2: 2, 85: 1, 257: 3, 133: 1, 259: 2},
    "aarch64": {52: 1, 53: 2, 452: 2, 56: 3, 33: 2},
}
_OPENAT2, _IO_URING_SETUP = 437, 425
_X32_CALL, _MPTCP, _SMC, _SMC_FAMILY = 0x40000000, 262, 256, 43
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def drop_privileges(user: list[int]) -> None:
    """Become `user`, if there is one, and keep no capability that reaches past the confinement."""
    for capability in set(range(_MOST_CAPABILITIES)) - {_TRACE}:
        try:
            prctl(_DROP_FROM_BOUNDING_SET, capability)
        except OSError as error:
            if error.errno != errno.EINVAL:  # This kernel has fewer.
                raise
    if user:
        os.setgroups(user[2:])
        os.setgid(user[1])
        os.setuid(user[0])
    header, sets = struct.pack("Ii", _CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    call("capget", header, ctypes.addressof(sets))
    kept = sets[1] & 1 << _TRACE
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
    prctl(_NO_NEW_PRIVILEGES, 1)


def landlock(writable: list[str], sockets: list[str], closed: list[int] | None, unbindable: list[int]) -> None:
    """Allow changes only below `writable`, others' sockets only below `sockets`, and TCP ports but the `closed`.

    With None for those, all ports are closed. The mounts already refuse writes, but not on one that arrives later.
    """
    version = call("landlock_create_ruleset", None, 0, 1)
    if version < _WITH_PORTS:
        raise OSError(errno.ENOSYS, f"landlock has version {version}, and {_WITH_PORTS} is needed")
    to_sockets = _CONNECT_TO_SOCKET_FILE if version >= _WITH_SOCKET_FILES else 0
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= _WITH_SCOPES else 0
    handled = struct.pack("3Q", _CHANGE_FOLDER | to_sockets, _BIND | _CONNECT, scopes)
    rules = call("landlock_create_ruleset", handled, len(handled), 0)
    allowed = [(path, _CHANGE_FOLDER if os.path.isdir(path) else _CHANGE_FILE) for path in writable]
    for path, rights in allowed + [(path, to_sockets) for path in sockets if to_sockets]:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            found = os.open(path, os.O_PATH)
            call("landlock_add_rule", rules, _PATH_RULE, struct.pack("=Qi", rights, found), 0)
            os.close(found)
    for port in set(range(2**16)) - set(closed) if closed is not None else ():
        rights = _CONNECT if port in unbindable else _BIND | _CONNECT
        call("landlock_add_rule", rules, _PORT_RULE, struct.pack("2Q", rights, port), 0)
    call("landlock_restrict_self", rules, 0)
    os.close(rules)


def filter_calls() -> None:
    """Refuse the ways to a TCP port that Landlock does not see, the OS user's keyrings, and set-user-id files.

    Such a file would give the gateway's OS user to anyone with a login on the machine. The other calls fail as on a
    kernel that lacks them, which programs expect.
    """
    if os.uname().machine not in _CALLS:
        raise OSError(errno.ENOSYS, f"seccomp: the calls of {os.uname().machine} are not known")
    architecture, open_socket, send_to, send_message, send_messages, *keyrings = _CALLS[os.uname().machine]
    modes = _SETTING_A_MODE[os.uname().machine]
    missing = _step(_RETURN, _FAIL | errno.ENOSYS)
    steps = [_step(_LOAD, 4), _step(_IF_EQUAL, architecture, 1, 0), missing]
    steps += [_step(_LOAD, 0), _step(_IF_ANY_BIT, _X32_CALL, 0, 1), missing]
    for number in (*keyrings, _IO_URING_SETUP, _OPENAT2):
        steps += [_step(_IF_EQUAL, number, 0, 1), missing]
    for number, argument, test, value, error in (
        (open_socket, 0, _IF_EQUAL, _SMC_FAMILY, errno.EAFNOSUPPORT),
        (open_socket, 2, _IF_EQUAL, _SMC, errno.EPROTONOSUPPORT),
        (open_socket, 2, _IF_EQUAL, _MPTCP, errno.EPROTONOSUPPORT),
        (send_to, 3, _IF_ANY_BIT, socket.MSG_FASTOPEN, errno.EOPNOTSUPP),
        (send_message, 2, _IF_ANY_BIT, socket.MSG_FASTOPEN, errno.EOPNOTSUPP),
        (send_messages, 3, _IF_ANY_BIT, socket.MSG_FASTOPEN, errno.EOPNOTSUPP),
        *((number, place, _IF_ANY_BIT, stat.S_ISUID, errno.EPERM) for number, place in modes.items()),
    ):
        steps += [_step(_LOAD, 0), _step(_IF_EQUAL, number, 0, 3), _step(_LOAD, 16 + 8 * argument)]
        steps += [_step(test, value, 0, 1), _step(_RETURN, _FAIL | error)]
    steps.append(_step(_RETURN, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(steps))
    call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def _step(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)
