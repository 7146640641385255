"""How an attempt's log lies in the blob store.

It is cut at every multiple of SEGMENT, and each piece is named for the offset at which it ends. The last, shorter
piece is written again under a new name whenever it grows. So a name always means the same bytes, whoever writes
it and however often, and the log's size in the attempt's row is all the index there is.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

from raygate.blobs.base import Blobs, MissingBlob
from raygate.domain.jobs import Attempt
from raygate.services.gateway import Gateway
from raygate.services.lifecycle import log_prefix
from raygate.store import attempts

SEGMENT = 128 * 2**10
_READ_AHEAD = 8


def attempt_prefix(attempt: Attempt) -> str:
    return f"{log_prefix(attempt.job)}/{attempt.number}"


def _key(attempt: Attempt, end: int) -> str:
    return f"{attempt_prefix(attempt)}/{end}"


def _floor(offset: int) -> int:
    return offset - offset % SEGMENT


class SegmentWriter:
    def __init__(self, gateway: Gateway, attempt: Attempt) -> None:
        self._gateway = gateway
        self._stored = attempt
        self._last: bytes | None = None
        self._obsolete: list[int] = []

    async def append(self, data: bytes, log_read: int) -> None:
        """All or nothing, and safe to repeat."""
        blobs, before = self._gateway.blobs, self._stored
        start = _floor(before.log_size)
        if self._last is None:
            last = await _piece(blobs, before, start) if before.log_size > start else None
            # If the blob is lost, padding keeps the offsets true.
            self._last = (last or b"").rjust(before.log_size - start)
        data = self._last + data
        pieces = {start + min(at + SEGMENT, len(data)): data[at : at + SEGMENT] for at in range(0, len(data), SEGMENT)}
        await asyncio.gather(*(blobs.put(_key(before, end), piece) for end, piece in pieces.items()))

        after = self._capped(replace(before, log_size=start + len(data), log_read=log_read))
        await self._gateway.db.write(attempts.grow_log, after)
        self._stored, self._last = after, data[_floor(len(data)) :]

        self._obsolete += range(max(before.gap_end, after.gap_start) + SEGMENT, after.gap_end + 1, SEGMENT)
        if start < before.log_size < after.log_size:
            self._obsolete.append(before.log_size)

    async def tidy(self) -> None:
        """Delete the pieces that appends have replaced or dropped."""
        if self._obsolete:
            await self._gateway.blobs.delete([_key(self._stored, end) for end in self._obsolete])
            self._obsolete = []

    def _capped(self, attempt: Attempt) -> Attempt:
        """Past the limit, the first half of it stays and the second holds the newest bytes."""
        half = _floor(self._gateway.config.limits.log_size // 2)
        gap_start, gap_end = attempt.gap_start or half, _floor(attempt.log_size - half)
        if gap_end <= max(gap_start, attempt.gap_end):
            return attempt
        return replace(attempt, gap_start=gap_start, gap_end=gap_end)


async def read_segments(gateway: Gateway, attempt: Attempt, start: int, end: int) -> AsyncIterator[tuple[int, bytes]]:
    """The kept bytes between two offsets, each piece with the offset at which it begins."""
    while start < end:
        if attempt.gap_start <= start < attempt.gap_end:
            start = attempt.gap_end
            continue
        stop = min(end, attempt.gap_start) if start < attempt.gap_start else end
        starts = [start, *range(_floor(start) + SEGMENT, stop, SEGMENT)[: _READ_AHEAD - 1]]
        pieces = await asyncio.gather(*(_piece(gateway.blobs, attempt, at) for at in starts))
        for at, piece in zip(starts, pieces, strict=True):
            if piece is None:
                # The log has grown or lost its middle since the row was read, or else the blob is truly gone.
                rows = await gateway.db.read(attempts.of_job, attempt.job)
                current = next((row for row in rows if row.id == attempt.id), attempt)
                if (current.log_size, current.gap_end) == (attempt.log_size, attempt.gap_end):
                    start = _floor(at) + SEGMENT
                attempt = current
                break
            yield at, piece[: end - at]
            start = at + len(piece)


async def _piece(blobs: Blobs, attempt: Attempt, start: int) -> bytes | None:
    try:
        return await blobs.get(_key(attempt, min(_floor(start) + SEGMENT, attempt.log_size)), start % SEGMENT) or None
    except MissingBlob:
        return None
