"""Hands out the ports of local clusters."""

import contextlib
import functools
import itertools
import secrets
import socket
from collections.abc import Collection, Iterator
from pathlib import Path

RESERVED = range(62_000, 65_000)
"""The ports for clusters, above those that Linux assigns by itself. A confined cluster can use only its own."""
_SETTINGS = Path("/proc/sys/net/ipv4")


def free_ports(count: int, taken: Collection[int] = ()) -> list[int]:
    """Return `count` reserved ports that nothing listens on.

    Ray binds them only seconds later, so successive calls go round the range and do not repeat a port.
    """
    candidates = itertools.islice(_sequence(), len(RESERVED))
    return list(itertools.islice((port for port in candidates if port not in taken and _is_free(port)), count))


def kernel_hands_them_out() -> bool:
    """Return whether a program that asks Linux for any free port may get a reserved one."""
    lowest, highest = map(int, (_SETTINGS / "ip_local_port_range").read_text().split())
    open_to_all = set(RESERVED) & set(range(lowest, highest + 1))
    for span in filter(None, (_SETTINGS / "ip_local_reserved_ports").read_text().strip().split(",")):
        first, _, last = span.partition("-")
        open_to_all -= set(range(int(first), int(last or first) + 1))
    return bool(open_to_all)


@functools.cache
def _sequence() -> Iterator[int]:
    return itertools.islice(itertools.cycle(RESERVED), secrets.randbelow(len(RESERVED)), None)


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind(("127.0.0.1", port))
        return True
    return False
