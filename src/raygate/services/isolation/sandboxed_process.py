"""The process that `sandbox.py` starts. It takes one call at a time from its stdin, a socket, until that closes."""

import contextlib
import os
import pickle
import resource
import signal
import socket
import struct
import traceback
from typing import BinaryIO

import psutil

from raygate.domain.errors import RaygateError

HEADER = struct.Struct("<Qdq")
"""What precedes a call: its length, and the seconds of processor time and the bytes of memory that it may take."""
LENGTH = struct.Struct("<Q")
"""What precedes an answer: its length."""
OUT_OF_TIME = signal.SIGPROF
OUT_OF_MEMORY = signal.SIGABRT  # As Rust's allocator also ends a process.
MOST_FILES = 250

_files: list[BinaryIO] = []


def passed_file(number: int) -> BinaryIO:
    """Return one of the open files that came with the current call. Unpickling the call invokes this."""
    return _files[number]


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with socket.socket(fileno=0) as link, contextlib.suppress(ConnectionError):
        while True:
            header, descriptors, _, _ = socket.recv_fds(link, HEADER.size, MOST_FILES)
            if not header:
                return
            length, seconds, memory = HEADER.unpack(header)
            if len(call := link.recv(length, socket.MSG_WAITALL)) < length:
                return
            with contextlib.ExitStack() as stack:
                _files[:] = [stack.enter_context(os.fdopen(each, "r+b")) for each in descriptors]
                answer = _answer(call, seconds, memory)
            link.sendall(LENGTH.pack(len(answer)) + answer)


def _answer(call: bytes, seconds: float, memory: int) -> bytes:
    """Run a pickled call under its limits, and return the pickled pair of its result and its error."""
    function, arguments = pickle.loads(call)
    usual = resource.getrlimit(resource.RLIMIT_AS)
    # The kernel enforces both, so they also apply inside a library's C code.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + memory, usual[1]))
    try:
        return pickle.dumps((function(*arguments), None))
    except MemoryError:
        os.abort()
    except RaygateError as refusal:
        return pickle.dumps((None, refusal))
    except OSError as error:
        return pickle.dumps((None, OSError(error.errno, error.strerror)))
    except Exception:
        return pickle.dumps((None, RuntimeError(traceback.format_exc())))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)
        signal.setitimer(signal.ITIMER_PROF, 0)
