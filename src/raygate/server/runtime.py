"""Settings of the process and its interpreter, for a server that runs for months."""

import ctypes
import gc
import platform
import resource
import sys

_OPEN_FILES = 65536
_SWITCH_INTERVAL = 0.0005
_OBJECTS_PER_COLLECTION = 5000
_M_ARENA_MAX, _M_MMAP_THRESHOLD = -8, -3  # From glibc's malloc.h.
_MAPPED_FROM = 2**19


def tune() -> None:
    """Tune the process for serving: open files, thread switching, garbage collection and malloc.

    Call it before any thread starts.
    """
    # Every running job and every follower holds a connection.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    # While a thread computes, the event loop waits this long for the GIL after each call into SQLite or the kernel.
    sys.setswitchinterval(_SWITCH_INTERVAL)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each thread has a heap of its own, which keeps the largest buffers that it ever held.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM)


def freeze() -> None:
    """Exempt the objects made during the start from garbage collection, whose pauses delay every request."""
    gc.collect()
    gc.freeze()
