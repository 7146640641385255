"""An attempt's log in parts of a few screens each, so that neither the gateway nor a browser ever holds all of it."""

import asyncio
from dataclasses import dataclass, field

from markupsafe import Markup

from raygate.domain.jobs.logs import LogRecord
from raygate.services.gateway import Gateway
from raygate.services.jobs.log_gaps import fill_gap
from raygate.services.jobs.log_segments import read_segments
from raygate.web.terminal import Terminal, last_frame, plain

WINDOW = 48 * 2**10
MOST_LINES = 600
_SEARCH_WINDOW = 2**20
_SEARCHED_AT_ONCE = 16 * 2**20
_MOST_MATCHES = 200
_AROUND_MATCH = 200


@dataclass(frozen=True, kw_only=True)
class Part:
    start: int
    end: int
    """Where the next part begins."""
    lines: list[Markup] = field(default_factory=list)
    unfinished: Markup | None = None
    """The line that is being written, which the next part replaces."""
    matches: list[tuple[int, Markup]] = field(default_factory=list)
    """Lines that a search found, each with its offset."""
    missing: bool = False
    """These bytes are no longer kept."""
    is_last: bool = False
    """Nothing more is stored so far."""


@dataclass(frozen=True)
class LogReader:
    gateway: Gateway
    log: LogRecord

    async def after(self, start: int, *, mid_line: bool = False) -> Part:
        start = min(start, self.log.size)
        if self.log.gap_start <= start < self.log.gap_end:
            return self._gap()
        limit = self._kept_span(start)[1]
        data = await self._read(start, min(start + WINDOW, limit))
        if mid_line:
            start, data = _from_next_line(start, data)
        if len(lines := data.split(b"\n", MOST_LINES)) > MOST_LINES:
            data = data[: len(data) - len(lines[-1])]
        return self._part(start, data if start + len(data) == limit else _whole_lines(data))

    async def before(self, end: int) -> Part:
        end = min(end, self.log.size)
        if self.log.gap_start < end <= self.log.gap_end:
            return self._gap()
        limit = self._kept_span(end - 1)[0]
        start = max(end - WINDOW, limit)
        data = await self._read(start, end)
        if start > limit:
            start, data = _from_next_line(start, data)
        if len(lines := data.rsplit(b"\n", MOST_LINES)) > MOST_LINES:
            start, data = start + len(lines[0]) + 1, data[len(lines[0]) + 1 :]
        return self._part(start, data)

    async def last_lines(self, count: int) -> list[Markup]:
        part = await self.before(self.log.size)
        return [line for line in part.lines if line.strip()][-count:]

    async def search(self, text: str, start: int) -> Part:
        """Whatever its letter case. Each call looks only so far, and the browser asks for the rest."""
        size, matches = self.log.size, list[tuple[int, Markup]]()
        at = start = min(start, size)
        while at < min(size, start + _SEARCHED_AT_ONCE) and len(matches) < _MOST_MATCHES:
            if self.log.gap_start <= at < self.log.gap_end:
                at = self.log.gap_end
                continue
            limit = self._kept_span(at)[1]
            data = await self._read(at, min(at + _SEARCH_WINDOW, limit))
            data = data if at + len(data) == limit else _whole_lines(data)
            found, at = await asyncio.to_thread(_find, text, data, at, _MOST_MATCHES - len(matches))
            matches += found
        return Part(start=start, end=at, matches=matches, is_last=at == size)

    def _gap(self) -> Part:
        start, end = self.log.gap_start, self.log.gap_end
        return Part(start=start, end=end, missing=True, is_last=end == self.log.size)

    def _kept_span(self, offset: int) -> tuple[int, int]:
        if offset >= self.log.gap_end:
            return self.log.gap_end, self.log.size
        return 0, self.log.gap_start

    async def _read(self, start: int, end: int) -> bytes:
        data = bytearray()
        async for begin, piece in read_segments(self.gateway, self.log, start, end):
            data += await fill_gap(self.gateway, self.log, start + len(data), begin) + piece
        return bytes(data + await fill_gap(self.gateway, self.log, start + len(data), end))

    def _part(self, start: int, data: bytes) -> Part:
        end, terminal = start + len(data), Terminal()
        is_last = end == self.log.size
        *whole, rest = data.split(b"\n")
        lines = [terminal.html(_text(line)) for line in whole]
        if rest and is_last and self.log.closed_at is None:
            # A progress bar is taken up again at its last frame, however long its line has grown.
            end -= len(rest) - rest.rstrip(b"\r").rfind(b"\r") - 1
            return Part(start=start, end=end, lines=lines, unfinished=terminal.html(_text(rest)), is_last=True)
        return Part(
            start=start, end=end, lines=[*lines, terminal.html(_text(rest))] if rest else lines, is_last=is_last
        )


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _is_within_character(data: bytes, at: int) -> bool:
    return at < len(data) and data[at] & 0xC0 == 0x80


def _from_next_line(start: int, data: bytes) -> tuple[int, bytes]:
    """Within a line that is longer than the window, from the next character."""
    skipped = data.find(b"\n", 0, -1) + 1 or next((at for at in range(4) if not _is_within_character(data, at)), 0)
    return start + skipped, data[skipped:]


def _whole_lines(data: bytes) -> bytes:
    """Within a line that is longer than the window, whole frames or else whole characters."""
    starts = (at for at in range(len(data) - 1, max(len(data) - 5, 0), -1) if not _is_within_character(data, at))
    return data[: data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1 or next(starts, len(data))]


def _find(text: str, data: bytes, start: int, most: int) -> tuple[list[tuple[int, Markup]], int]:
    """The lines of `data` that show `text`, and the offset up to which it has looked."""
    wanted, searched = text.lower(), plain(_text(data)).lower()
    matches: list[tuple[int, Markup]] = []
    at = start
    if wanted in searched:
        for line, lowered in zip(data.split(b"\n"), searched.split("\n"), strict=True):
            if len(matches) == most and line:
                return matches, at
            if wanted in lowered and wanted in (shown := plain(last_frame(_text(line)))).lower():
                place = shown.lower().index(wanted)
                excerpt = shown[max(place - _AROUND_MATCH, 0) : place + len(text) + _AROUND_MATCH]
                matches.append((at, Terminal(marked=text).html(excerpt)))
            at += len(line) + 1
    return matches, start + len(data)
