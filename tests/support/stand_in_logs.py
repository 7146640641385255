"""A job's log on the stand-in: Ray's own file, and the parts that a log writer would make of it."""

from collections import defaultdict

from raygate.rayclient.log_writer import PART_SIZE, RUNNING, records


class LogFiles:
    def __init__(self):
        self.original = []
        self._size = 0
        self._phase = RUNNING
        self._writing = False
        # Packed only when they are read, so that a gigabyte is printed at once.
        self._unpacked = defaultdict(list)
        self._lines = defaultdict(list)

    def append(self, data):
        self.original.append(data)
        if self._writing:
            self._copy(data)

    def start_writer(self):
        self._writing = True
        self._copy(b"".join(self.original))

    def end_writer(self, phase=None):
        """Without a phase, it is killed."""
        if self._writing and phase is not None:
            self._phase = phase
            self._copy(b"")
        self._writing = False

    def part(self, number):
        """Its lines, or None if there is no such file."""
        for offset, phase, data in self._unpacked.pop(number, ()):
            lines = self._lines[number]
            lines += records(len(lines), offset, phase, data).splitlines(keepends=True)
        return self._lines.get(number)

    def _copy(self, data):
        while True:
            part, room = self._size // PART_SIZE, PART_SIZE - self._size % PART_SIZE
            self._unpacked[part].append((self._size, self._phase, data[:room]))
            self._size += min(room, len(data))
            if len(data) < room:
                return
            data = data[room:]
