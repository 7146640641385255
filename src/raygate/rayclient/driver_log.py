"""Reads a driver's log from an offset, through the dashboard alone, with no request left open.

The dashboard gives a file's last N lines or all of it, and takes no offset. Its stream holds one of 100 request slots
until the file is next written, which after a job's end is never. So `log_writer` runs beside each command and copies
the log into parts of PART_SIZE. Each line of a part is a record: its number, its offset, the job's phase, and the
bytes compressed. A reader polls the last few lines, whose numbers tell how many more to ask for.

Ray's own file stays as it is. Unless the job empties it, offsets are the same in both, so it can stand in for them.
"""

import base64
import contextlib
import functools
import inspect
import zlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NamedTuple

from raygate.rayclient import log_writer
from raygate.rayclient.client import ALL_LINES, RayClient
from raygate.rayclient.errors import LogMissing
from raygate.rayclient.log_writer import ESCAPES, PADDING, PART_SIZE, RUNNING, part_name

_SOURCE_VARIABLE = "RAYGATE_LOG_WRITER"
# The shell's parent is Ray's supervisor, whose Python is there whatever the job's PATH. The subshell keeps the writer
# from the job's `wait`, and from the signals of a stop.
START_WRITER = f'(/proc/$PPID/exe -ISc "${_SOURCE_VARIABLE}" $$ $PPID 2>/dev/null &); unset {_SOURCE_VARIABLE}; '
_CHEAP_TO_REPEAT = 4096
_LARGEST_PART_FILE = 40 * PART_SIZE  # The size of a part if the job prints one byte at a time.


def with_log_writer(submission: dict[str, Any]) -> dict[str, Any]:
    """Return a submit's body, changed to start the log writer before the job's command."""
    env = submission.get("runtime_env", {})
    variables = env.get("env_vars", {}) | {_SOURCE_VARIABLE: _writer_source()}
    return submission | {
        "entrypoint": START_WRITER + submission["entrypoint"],
        "runtime_env": env | {"env_vars": variables},
    }


class _Record(NamedTuple):
    line: int
    offset: int
    phase: int
    packed: bytes


class DriverLog:
    """A reader of one Ray job's log, which remembers how far it has read."""

    def __init__(self, submission_id: str, node: str, offset: int = 0) -> None:
        self.offset = offset
        """The number of bytes of the log that have been returned."""
        self.phase = RUNNING
        """The job's phase at `offset`. All that it printed before it reached this phase has been returned."""
        self._name = f"job-driver-{submission_id}.log"
        self._node = node
        self._line = 0
        self._expected = 0
        """The number of lines in the last read, if they were small. Asking for as many again saves a request."""

    async def read(self, ray: RayClient) -> bytes:
        """Return the log's next bytes, from at most one part, or b"" if there are no new ones.

        Raises LogMissing if the log writer has not started.
        """
        records = await self._fetch(ray, PADDING + self._expected if self._line else ALL_LINES)
        if records and records[0].line > self._line:
            records = await self._fetch(ray, records[-1].line + 1 - self._line + PADDING)
        if records and records[0].line > self._line:
            records = await self._fetch(ray, ALL_LINES)
        new = [record for record in records if record.line >= self._line]
        self._expected = len(new) if sum(len(record.packed) for record in new) <= _CHEAP_TO_REPEAT else 0
        return b"".join(self._take(new))

    async def read_original(self, ray: RayClient) -> AsyncGenerator[bytes]:
        """Yield the rest of the log from Ray's own file, for a job whose log writer does not run.

        Ray sends the whole file, so the bytes before `offset` are skipped here.
        """
        position, self._line = 0, 0
        async with contextlib.aclosing(ray.stream_log_file(self._node, self._name)) as chunks:
            async for chunk in chunks:
                position += len(chunk)
                if position > self.offset:
                    new, self.offset = chunk[self.offset - position :], position
                    yield new
        if position < self.offset:
            raise LogMissing("Ray's file of it has become shorter")

    async def _fetch(self, ray: RayClient, lines: int) -> list[_Record]:
        name = part_name(self._name, self.offset // PART_SIZE)
        *whole, _unfinished = (await ray.log_file(self._node, name, lines, _LARGEST_PART_FILE)).split(b"\n")
        records = []
        with contextlib.suppress(ValueError):
            for text in whole:
                line, offset, phase, packed = text.split(b" ", 3)
                records.append(_Record(int(line), int(offset), int(phase), packed))
        return records

    def _take(self, records: list[_Record]) -> Iterator[bytes]:
        """Yield the new bytes of each record, and advance `offset`.

        Stops at a record that is damaged or out of place, which the job's code could have written.
        """
        end = self.offset - self.offset % PART_SIZE + PART_SIZE
        for record in records:
            data = _unpacked(record.packed)
            if data is None or record.offset > self.offset or record.offset + len(data) > end:
                return
            new = data[self.offset - record.offset :]
            self.offset, self.phase, self._line = self.offset + len(new), record.phase, record.line + 1
            yield new
            if self.offset == end:
                # The phase in the next part is the one that counts.
                self.phase, self._line = RUNNING, 0
                return


def _unpacked(packed: bytes) -> bytes | None:
    for plain, escaped in reversed(ESCAPES):
        packed = packed.replace(escaped, plain)
    inflater = zlib.decompressobj()
    with contextlib.suppress(zlib.error):
        data = inflater.decompress(packed, PART_SIZE + 1)
        if inflater.eof or not packed:
            return data
    return None


@functools.cache
def _writer_source() -> str:
    """Return the log writer's source as one line of Python without backslashes.

    Ray shows it to the job in JSON, whose escapes a shell's `echo` would undo.
    """
    encoded = base64.b64encode(zlib.compress(inspect.getsource(log_writer).encode())).decode()
    return f"import binascii, zlib; exec(zlib.decompress(binascii.a2b_base64('{encoded}')))  # Raygate log writer"
