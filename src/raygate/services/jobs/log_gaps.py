"""Saying why some bytes of a log cannot be read."""

from raygate.domain.jobs.logs import LogRecord
from raygate.domain.quantities import format_bytes
from raygate.services.gateway import Gateway
from raygate.store.jobs import logs


async def gap_notice(gateway: Gateway, log: LogRecord, start: int, end: int) -> bytes:
    """The lines that stand for the bytes between two offsets, which the blob store lacks."""
    if start >= end:
        return b""
    log = await gateway.db.read(logs.current, log)  # Its middle may have been dropped since it was read.
    dropped = max(0, min(end, log.gap_end) - max(start, log.gap_start))
    kept = f"\n[raygate] {format_bytes(dropped)} are not kept here: the log passed its size limit or its retention\n"
    return (kept.encode() if dropped else b"") + _lost(end - start - dropped)


async def fill_gap(gateway: Gateway, log: LogRecord, start: int, end: int) -> bytes:
    """The notice in exactly the gap's size, for a page. Its padding is never shown there."""
    return (await gap_notice(gateway, log, start, end))[: end - start].ljust(end - start, b"\0")


def in_place_of_lost(size: int) -> bytes:
    """The notice in exactly that size, so that the offsets after it stay true."""
    return _lost(size)[:size].ljust(size)


def _lost(size: int) -> bytes:
    return (
        f"\n[raygate] {format_bytes(size)} are lost here: the blob store no longer has them\n".encode() if size else b""
    )
