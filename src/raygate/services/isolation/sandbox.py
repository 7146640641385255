"""Runs work on untrusted input in another process, with a bound on its time and memory whatever the input is.

The process is kept for the next call, so a small one costs about a millisecond.
"""

import asyncio
import contextlib
import io
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import psutil

from raygate.domain.errors import Invalid, TooLarge, Unavailable
from raygate.domain.quantities import format_bytes, format_duration
from raygate.services.isolation import sandboxed_process
from raygate.services.isolation.sandboxed_process import HEADER, LENGTH, MOST_FILES, OUT_OF_MEMORY, OUT_OF_TIME

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

MEMORY = 256 * 2**20
_PROCESSES = 4
_KEPT_SECONDS = 600.0
_LARGEST_KEPT = 128 * 2**20

until_client_leaves: ContextVar[Callable[[], Awaitable[None]] | None] = ContextVar("client", default=None)
"""A function that returns when the current request's client disconnects. Await it only after reading the body."""


class Work(NamedTuple):
    """The limit of a sandboxed call, and the words with which a call that passes it is refused."""

    kind: str
    """A project does one piece of work of each kind at a time."""
    name: str
    """The start of a refusal's message, such as "reading the archive". `advice` is its end."""
    seconds: float
    """The limit in processor time, so that a busy machine refuses nothing that an idle one accepts."""
    advice: str


class Sandbox:
    """One replica's sandboxed processes. A few work at a time, and idle ones are kept for later calls."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_PROCESSES)
        self._locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()
        self._idle: dict[_Process, asyncio.TimerHandle] = {}

    async def run(self, work: Work, project: str, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Call `function(*arguments)` in a sandboxed process, and return its result or raise its RaygateError.

        Raises TooLarge if the call passes its time or memory. The process imports the function by its name, and gets
        the arguments pickled. Temporary files among them are shared, not copied.
        """
        call = asyncio.create_task(self._call(work, project, function, arguments))
        leaves = until_client_leaves.get()
        tasks = [call, *([asyncio.ensure_future(leaves())] if leaves else [])]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                raise Invalid("the request broke off")
            result: T = call.result()
            return result
        finally:
            for task in tasks:
                task.cancel()

    async def _call(self, work: Work, project: str, function: object, arguments: object) -> Any:
        async with self._locks.setdefault((project, work.kind), asyncio.Lock()), self._slots:
            process = self._take()
            try:
                result, error = await process.call(work, function, arguments)
            except BaseException:
                process.end()
                raise
            self._keep(process)
        if error:
            raise error
        return result

    def _take(self) -> "_Process":
        while self._idle:
            process, expiry = self._idle.popitem()
            expiry.cancel()
            if process.is_worth_keeping():
                return process
            process.end()
        return _Process()

    def _keep(self, process: "_Process") -> None:
        def expire() -> None:
            del self._idle[process]
            process.end()

        seconds = _KEPT_SECONDS if process.is_worth_keeping() else 0
        self._idle[process] = asyncio.get_running_loop().call_later(seconds, expire)


class _Process:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", f"from {sandboxed_process.__name__} import main; main()"]
        try:
            self._link, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        except OSError as error:
            raise Unavailable(f"the gateway cannot start a process ({error.strerror}); try again shortly") from error
        self._link.setblocking(False)

    def is_worth_keeping(self) -> bool:
        return self._process.poll() is None and psutil.Process(self._process.pid).memory_info().rss < _LARGEST_KEPT

    def end(self) -> None:
        self._link.close()
        self._process.kill()
        asyncio.get_running_loop().run_in_executor(None, self._process.wait)

    async def call(self, work: Work, function: object, arguments: object) -> Any:
        call, descriptors = _pickled((function, arguments))
        if len(descriptors) > MOST_FILES:
            raise TooLarge(f"{work.name} takes more than {MOST_FILES} files at once")
        # The two processes share each file's offset, and ours counts on it not to move.
        offsets = [os.lseek(each, 0, os.SEEK_CUR) for each in descriptors]
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._link, [HEADER.pack(len(call), work.seconds, MEMORY)], descriptors)
            await asyncio.get_running_loop().sock_sendall(self._link, call)
            answer = await self._receive(*LENGTH.unpack(await self._receive(LENGTH.size)))
            for descriptor, offset in zip(descriptors, offsets, strict=True):
                os.lseek(descriptor, offset, os.SEEK_SET)
            return pickle.loads(answer)
        bounds = {
            -OUT_OF_TIME: f"{format_duration(work.seconds)} of processor time",
            -OUT_OF_MEMORY: f"{format_bytes(MEMORY)} of memory",
        }
        if bound := bounds.get(await asyncio.to_thread(self._process.wait)):
            raise TooLarge(f"{work.name} takes more than {bound}; {work.advice}")
        raise Unavailable(f"{work.name} was cut off on the gateway's machine; try again")

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := await asyncio.get_running_loop().sock_recv(self._link, min(size - len(data), 2**20))):
                raise ConnectionResetError
            data += chunk
        return data


def _pickled(value: object) -> tuple[bytes, list[int]]:
    """Pickle a value, and return it with the descriptors of the open files in it."""
    descriptors: list[int] = []

    def by_number(file: io.BufferedRandom) -> tuple[Any, ...]:
        file.flush()
        descriptors.append(file.fileno())
        return sandboxed_process.passed_file, (len(descriptors) - 1,)

    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.dispatch_table = {io.BufferedRandom: by_number}
    pickler.dump(value)
    return buffer.getvalue(), descriptors
