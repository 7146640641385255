"""Reads the log of a job's workers, a page of whole lines at a time."""

import asyncio
import contextlib
from dataclasses import dataclass

from raygate.domain.access.callers import Caller
from raygate.domain.jobs.logs import WORKERS
from raygate.domain.jobs.worker_lines import LineFilter
from raygate.domain.states import JobState
from raygate.services.gateway import Gateway
from raygate.services.jobs.logs import Log, open_log
from raygate.store.db import signals

_PAGE = 2**20
_FIRST_WAIT = 5.0
_FOLLOWERS_WAIT = 2.0


@dataclass(frozen=True)
class LinePage:
    data: bytes
    end: int
    """Where the next page begins."""
    size: int
    """Where the stored log ends."""
    complete: bool
    """Whether the job has ended and this is the last page."""


async def open_fresh(gateway: Gateway, caller: Caller, job_id: str, offset: int, wait: bool) -> Log:
    """Open the workers' log. For a new reader, or with `wait` for one at its end, first wait for a fresh copy.

    The workers' files are seldom copied while nobody reads them.
    """
    log = await open_log(gateway, caller, job_id, WORKERS)
    has_workers = log.job.state is JobState.RUNNING and log.job.driver_id
    is_new, is_at_end = has_workers and not offset, wait and offset >= log.size and not log.job.state.ended
    if not is_new and not is_at_end:
        return log
    with gateway.db.signals.listen(signals.copied_topic(log.job.seq)) as wakeup:
        await wakeup.wait(_FIRST_WAIT if is_new else _FOLLOWERS_WAIT)
    return await open_log(gateway, caller, job_id, WORKERS)


async def page(log: Log, wanted: LineFilter, offset: int, tail: int | None, attempt: int | None) -> LinePage:
    """Return about 1 MiB of whole lines from `offset` on, keeping those that `wanted` lets through."""
    end, size = await log.span(offset, tail, attempt)
    data = bytearray()
    async with contextlib.aclosing(log.read(end, size, banners=attempt is None)) as chunks:
        async for chunk in chunks:
            data += chunk.data
            end = chunk.end
            if len(data) >= _PAGE and end < size and b"\n" in chunk.data:
                unfinished = len(chunk.data.rpartition(b"\n")[2])
                data, end = data[: len(data) - unfinished], end - unfinished
                break
    lines = await asyncio.to_thread(wanted.apply, bytes(data)) if wanted else bytes(data)
    return LinePage(lines, end, size, log.job.state.ended and end >= size)
