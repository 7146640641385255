"""The lines of the workers' log. Each begins with its source: `[task train, pid 812, node 10.0.0.5] `."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_BLOCK = 2**16
_LONGEST_NAME = 100
_NOTICE = b"[raygate] "
# Ray writes such a mark to a worker's files whenever the value changes, even after a line that has not ended.
_MARK = re.compile(rb":(task_name|actor_name|job_id):([^\n]*)\n")
_SOURCE = re.compile(rb"\[(?:(task|actor) ([^,\n]*)|worker), pid \d+, node ([^\]\n]*)\] ")
UNNAMED = "worker"


def label(data: bytes, name: str, place: str, room: int) -> tuple[bytes, str]:
    """Prefix each line of a worker's file with its source, and return the lines and the worker's latest name.

    `data` is whole lines. `name` is the task or actor that the worker ran before them. The output stops soon after
    `room` bytes.
    """
    output = bytearray()
    for block in _blocks(data):
        pieces = iter(_MARK.split(block))
        for text in pieces:
            if text:
                prefix = f"[{name}, {place}] ".encode()
                output += prefix + _last_frames(text.removesuffix(b"\n")).replace(b"\n", b"\n" + prefix) + b"\n"
            kind, value = next(pieces, b""), next(pieces, b"")
            if kind == b"actor_name" or (kind == b"task_name" and not name.startswith("actor ")):
                name = f"{kind.decode().removesuffix('_name')} {plain_name(value.decode(errors='replace'))}"
        if len(output) > room:
            break
    return bytes(output), name


def notice(text: str) -> bytes:
    """Format a message of Raygate's own as a line of the workers' log."""
    return _NOTICE + f"{text}\n".encode()


def plain_name(name: str) -> str:
    """Shorten a name that a job's code chose, and replace commas and unprintable characters, for a log or a reason."""
    return "".join(c if c.isprintable() and c != "," else " " for c in name[:_LONGEST_NAME]).strip()


@dataclass(frozen=True, kw_only=True)
class LineFilter:
    """Selects the lines of the workers' log by task or actor, and by node. Raygate's own notices always pass."""

    task: str | None = None
    actor: str | None = None
    node: str | None = None

    def __bool__(self) -> bool:
        return bool(self.task or self.actor or self.node)

    def apply(self, data: bytes) -> bytes:
        """Return only the lines of `data` that pass the filter."""
        return b"".join(line + b"\n" for line in data.split(b"\n") if self._passes(line))

    def _passes(self, line: bytes) -> bool:
        if not (source := _SOURCE.match(line)):
            return line.startswith(_NOTICE)
        kind, name, node = (part.decode(errors="replace") for part in source.groups(b""))
        wanted = {"task": self.task, "actor": self.actor}.get(kind)
        # An actor's own __repr__ may follow the name of its class.
        is_named = wanted and plain_name(wanted) in (name, name.partition("(")[0])
        return bool(is_named or not (self.task or self.actor)) and node == (self.node or node)


def _blocks(data: bytes) -> Iterator[bytes]:
    """Split data into blocks of about 64Ki, at the ends of lines."""
    start = 0
    while start < len(data):
        end = data.find(b"\n", start + _BLOCK) + 1 or len(data)
        yield data[start:end]
        start = end


def _last_frames(text: bytes) -> bytes:
    """Keep what a terminal would show of each progress bar, since a carriage return would hide the line's source."""
    if b"\r" not in text:
        return text
    return b"\n".join(line.rstrip(b"\r").rpartition(b"\r")[2] for line in text.split(b"\n"))
