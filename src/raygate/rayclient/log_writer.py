"""Runs beside a job's command, and copies its log into parts that `driver_log` can read from any offset.

It also measures the utilization of the command's processes. This source is sent with each job, so it uses only the
standard library of any Python 3.
"""

# It starts with every job, and importing pathlib would double that time.
# ruff: noqa: PTH103, PTH110, PTH115, PTH123, PTH208

import os
import sys
import time
import zlib

PART_SIZE = 2**20
PADDING = 12
SHORT_RECORD = 256
RUNNING, EXITED, ENDED = 0, 1, 2
TRUNCATED = b"\n[raygate] The job emptied its log file, as `>/dev/stderr` does, so lines may be lost. Use `>&2`.\n"
USE_FILE = "raygate/use"
USE_INTERVAL = 5
ESCAPES = ((b"\\", b"\\b"), (b"\n", b"\\n"), (b"\r", b"\\r"))


def part_name(log_name: str, part: int) -> str:
    """Return the path of one part of a log, relative to the node's log folder."""
    return f"raygate/{log_name}.{part}"


def records(line: int, offset: int, phase: int, data: bytes) -> bytes:
    """Encode `data` as one record's line. Empty records pad a long one, so that a part's last lines are short."""
    packed = zlib.compress(data, 1)
    for plain, escaped in ESCAPES:
        packed = packed.replace(plain, escaped)
    padding = range(line + 1, line + 1 + PADDING) if len(packed) > SHORT_RECORD else ()
    empty = (b"%d %d %d \n" % (number, offset + len(data), phase) for number in padding)
    return b"".join([b"%d %d %d %s\n" % (line, offset, phase, packed), *empty])


class Meter:
    """Adds lines to the node's USE_FILE: the log's name, and the command's cores, bytes of memory and process ids."""

    def __init__(self, log: str, shell: int) -> None:
        self.folder, self.name = os.path.split(log)
        self.shell = shell
        self.others: set[int] = set()
        self.at, self.ticks = time.monotonic(), 0

    def measure_if_due(self) -> None:
        """Append the command's CPU and memory to USE_FILE, if USE_INTERVAL seconds have passed since the last time."""
        if (seconds := time.monotonic() - self.at) < USE_INTERVAL:
            return
        self.at += seconds
        ours = self._processes()
        # The CPU time of a process that has ended is included in its parent's.
        before, self.ticks = self.ticks, sum(int(ticks) for stat in ours.values() for ticks in stat[11:15])
        cores = max(self.ticks - before, 0) / os.sysconf("SC_CLK_TCK") / seconds
        memory = sum(int(stat[21]) for stat in ours.values()) * os.sysconf("SC_PAGE_SIZE")
        try:
            with open(f"{self.folder}/{USE_FILE}", "a") as file:
                if file.tell() > 4 * PART_SIZE:
                    file.truncate(0)
                file.write(f"{self.name} {cores:.2f} {memory} {' '.join(map(str, list(ours)[:64]))}\n")
        except OSError:
            pass

    def _processes(self) -> "dict[int, list[bytes]]":
        """Return the fields of /proc/PID/stat from the third on, by pid, for the shell's session and descendants."""
        pids, stats = {int(name) for name in os.listdir("/proc") if name.isdigit()}, {}
        for pid in pids - self.others:
            try:
                with open(f"/proc/{pid}/stat", "rb") as file:
                    stats[pid] = file.read().rpartition(b")")[2].split()
            except OSError:
                pass
        ours: dict[int, list[bytes]] = {}
        for _, pid in sorted((int(stat[19]), pid) for pid, stat in stats.items() if len(stat) > 21):
            if self.shell in (pid, int(stats[pid][3])) or int(stats[pid][1]) in ours:
                ours[pid] = stats[pid]
        self.others = pids - set(ours)
        return ours


def copy(log: str, shell: int, supervisor: int) -> None:
    """Copy the growing log into its parts, until the job's supervisor process has ended."""
    folder, name = os.path.split(log)
    os.makedirs(f"{folder}/raygate", exist_ok=True)

    def append(part: int, text: bytes, mode: str = "ab") -> int:
        with open(f"{folder}/{part_name(name, part)}", mode) as file:
            file.write(text)
        return text.count(b"\n")

    offset, phase, meter = 0, RUNNING, Meter(log, shell)
    last, notice, warned = b"", b"", False
    line = append(0, records(0, 0, phase, b""), "xb")
    with open(log, "rb", buffering=0) as source:
        while phase != ENDED:
            meter.measure_if_due()
            now = ENDED if _gone(supervisor) else EXITED if _gone(shell) else RUNNING
            part, room = offset // PART_SIZE, PART_SIZE - offset % PART_SIZE
            if os.pread(source.fileno(), len(last), source.tell() - len(last)) != last:
                source.seek(0)
                last, notice, warned = b"", notice if warned else TRUNCATED, True
            data, notice = notice[:room], notice[room:]
            new = source.read(room - len(data))
            data, last = data + new, (last + new[-SHORT_RECORD:])[-SHORT_RECORD:]
            if len(data) == room:
                first = append(part + 1, records(0, offset + room, phase, b""))
                append(part, records(line, offset, phase, data))
                line = first
            else:
                if data or now != phase:
                    phase = now
                    line += append(part, records(line, offset, phase, data))
                time.sleep(0.05 if len(data) > 16 * SHORT_RECORD else 0.01)
            offset += len(data)


def _gone(pid: int) -> bool:
    return not os.path.exists(f"/proc/{pid}")


if __name__ == "__main__":
    os.setsid()
    copy(os.readlink("/proc/self/fd/1"), int(sys.argv[1]), int(sys.argv[2]))
