"""Copying an attempt's log out of its cluster while it runs, with secrets masked."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterable
from typing import ClassVar

from raygate.controllers.loops import RETRY_PAUSE
from raygate.domain.errors import Unavailable
from raygate.domain.jobs import Attempt
from raygate.domain.masking import Replacer, masks
from raygate.rayclient.client import RayClient
from raygate.rayclient.errors import RayUnreachable
from raygate.services.gateway import Gateway
from raygate.services.log_segments import SegmentWriter
from raygate.services.logs import READER_INTERVAL
from raygate.store import signals

log = logging.getLogger(__name__)

_RAYS_FIRST_LINE = re.compile(rb"\A[^\n]*Runtime env is setting up\.[^\n]*\n")
_LONGEST_FIRST_LINE = 1024
_BUFFER = 2 * 2**20
_READ_INTERVAL = 0.02
_UNREAD_INTERVAL = 0.5
_UNREAD_WRITES_PER_SECOND = 100


class LogCopier:
    _running: ClassVar[int] = 0

    def __init__(self, gateway: Gateway, attempt: Attempt, entrypoint: str, secrets: Iterable[str]) -> None:
        self._gateway = gateway
        self._attempt = attempt
        self._writer = SegmentWriter(gateway, attempt)
        # Ray writes this line at some point after the command has started, even in the middle of another.
        announcement = f"Running entrypoint for job {attempt.submission_id}: {entrypoint}\n"
        self._filter = Replacer(masks(secrets) | {announcement.encode(): b""})
        self._received = attempt.log_read
        self._first_line: bytes | None = None if attempt.log_read else b""
        self._unstored = bytearray()
        self._storing = asyncio.Lock()
        self._grown = signals.Alarm()

    async def follow(self, ray: Callable[[], RayClient | None], node: str) -> None:
        """Until it is cancelled."""
        LogCopier._running += 1
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_storing())
                while True:
                    with contextlib.suppress(RayUnreachable):
                        if client := ray():
                            await self._copy(client, node, follow=True)
                    await asyncio.sleep(RETRY_PAUSE)
        finally:
            LogCopier._running -= 1

    async def catch_up(self, ray: RayClient, node: str) -> None:
        """After the job has ended. A followed log does not say where it ends, so this reads the file itself."""
        await self._copy(ray, node, follow=False)

    def take_instead(self, text: str) -> None:
        """For an attempt whose command never started, and which so has no log on Ray that we could find."""
        self._take(text.encode()[self._received :])

    async def finish(self) -> None:
        self._unstored += self._filter.feed(self._first_line or b"") + self._filter.finish()
        self._first_line = None
        await self._store()

    async def _copy(self, ray: RayClient, node: str, follow: bool) -> None:
        skip = self._received
        async with contextlib.aclosing(ray.log(self._attempt.submission_id, node, follow=follow)) as chunks:
            async for chunk in chunks:
                if skip < len(chunk):
                    self._take(chunk[skip:])
                skip = max(skip - len(chunk), 0)
                if len(self._unstored) >= _BUFFER:
                    await self._store()

    def _take(self, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._first_line is not None:
            self._first_line += chunk
            if b"\n" not in chunk and len(self._first_line) < _LONGEST_FIRST_LINE:
                return
            chunk, self._first_line = _RAYS_FIRST_LINE.sub(b"", self._first_line), None
        self._unstored += self._filter.feed(chunk)
        if self._unstored:
            self._grown.ring()

    async def _keep_storing(self) -> None:
        """At once while someone reads. Otherwise less often, and the more logs there are the less."""
        read_until = 0.0
        with self._gateway.db.signals.listen(signals.reader_topic(self._attempt.job)) as reader:
            while await self._grown.wait():
                await self._store()
                await asyncio.sleep(_READ_INTERVAL)
                unread = max(_UNREAD_INTERVAL, LogCopier._running / _UNREAD_WRITES_PER_SECOND)
                if await reader.wait(0 if time.monotonic() < read_until else unread):
                    read_until = time.monotonic() + 3 * READER_INTERVAL

    async def _store(self) -> None:
        """Waits out an outage, which holds back the copying and so bounds the memory."""
        async with self._storing:
            while self._unstored:
                data = bytes(self._unstored)
                try:
                    await self._writer.append(data, self._received - len(self._filter.held))
                except Unavailable as error:
                    log.warning("storing a log: %s", error)
                    await asyncio.sleep(RETRY_PAUSE)
                    continue
                del self._unstored[: len(data)]
                with contextlib.suppress(Unavailable):
                    await self._writer.tidy()
                return
