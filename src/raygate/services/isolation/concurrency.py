"""Projects take turns at the event loop, and at requests that cost much time or memory."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Hashable
from contextvars import ContextVar
from typing import Protocol, TypeVar

from raygate.domain.errors import Invalid, Throttled
from raygate.threads import ANONYMOUS, working_for

T = TypeVar("T")

MOST_COSTLY = 64
"""The costly requests that a project may have in flight."""
LARGE = 64 * 2**10
"""The bytes from which a body is costly to read or to write."""
_BEGUN_AT_ONCE = 16
_ACTIVE_SECONDS = 2.0
_LONGEST_REST = 0.5
_PATIENCE = 1.0


class RequestInfo(Protocol):
    @property
    def route(self) -> Hashable: ...

    @property
    def is_costly(self) -> bool:
        """Whether every request for its route is."""

    async def has_left(self) -> bool: ...


class _Share:
    def __init__(self) -> None:
        self.beginning = asyncio.Semaphore(_BEGUN_AT_ONCE)
        self.writing = asyncio.Semaphore()
        self.working: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.costly = 0


class Turns:
    """What the projects hold of one replica."""

    def __init__(self) -> None:
        self.shares: dict[str, _Share] = defaultdict(_Share)
        self._latest = ANONYMOUS
        self._alternated_at = -_ACTIVE_SECONDS

    def note_request(self, project: str) -> None:
        if project != self._latest:
            if self._latest != ANONYMOUS:
                self._alternated_at = time.monotonic()
            self._latest = project

    @property
    def are_contended(self) -> bool:
        """Whether more than one project has made a request just now."""
        return time.monotonic() - self._alternated_at < _ACTIVE_SECONDS


class Turn:
    """One request's part in this.

    A project's costly requests work one at a time on each route. A slow client holds up no other.
    """

    def __init__(self, turns: Turns, asker: RequestInfo) -> None:
        self._turns = turns
        self._asker = asker
        self._counted: _Share | None = None
        self._held: tuple[asyncio.Lock, float] | None = None
        self._patience = _PATIENCE

    async def begin(self, project: str) -> None:
        """Call it once the request's project is known. Raises Throttled if that has too many costly ones."""
        working_for.set(project)
        self._turns.note_request(project)
        await _spread_over_rounds(self._share.beginning)
        if self._asker.is_costly:
            self.count_as_costly()
            await self.take()

    @property
    def is_counted(self) -> bool:
        return self._counted is not None

    def count_as_costly(self) -> None:
        if self._counted:
            return
        if self._share.costly >= MOST_COSTLY:
            raise Throttled(
                f"this project has {MOST_COSTLY} costly requests in flight, such as lists and large submits; "
                "send fewer at once"
            )
        self._counted = self._share
        self._counted.costly += 1

    async def take(self) -> None:
        """Wait until no other request of the project works on this route. The turn lasts until the next write."""
        if self._held:
            return
        has_to_wait = self._lock.locked()
        await self._acquire()
        if has_to_wait and await self._asker.has_left():
            raise Invalid("the request broke off")

    async def wait_for_client(self, piece: Awaitable[T]) -> T:
        """Only a quick client keeps the turn while it sends. Then few bodies are in memory at once."""
        if not self._held:
            return await piece
        began = time.monotonic()
        lending = asyncio.get_running_loop().call_later(max(self._patience, 0), self._give_back)
        try:
            received = await piece
        finally:
            lending.cancel()
        self._patience -= time.monotonic() - began
        if not self._held:
            await self._acquire()
        return received

    async def before_write(self, size: int) -> None:
        self._give_back()
        if size >= LARGE:
            await _spread_over_rounds(self._share.writing)

    async def before_next_piece(self) -> None:
        if self._asker.is_costly:
            await self._acquire()

    def end(self) -> None:
        self._give_back()
        if self._counted:
            self._counted.costly -= 1

    @property
    def _share(self) -> _Share:
        return self._turns.shares[working_for.get() or ANONYMOUS]

    @property
    def _lock(self) -> asyncio.Lock:
        return self._share.working[self._asker.route]

    async def _acquire(self) -> None:
        await (lock := self._lock).acquire()
        self._held = lock, time.monotonic()

    def _give_back(self) -> None:
        if self._held is None:
            return
        (lock, since), self._held = self._held, None
        if self._turns.are_contended:
            # Python runs one thread at a time, so only a rest leaves the others their half.
            asyncio.get_running_loop().call_later(min(time.monotonic() - since, _LONGEST_REST), lock.release)
        else:
            lock.release()


current: ContextVar[Turn] = ContextVar("turn")
"""Set for each request."""


async def _spread_over_rounds(places: asyncio.Semaphore) -> None:
    """Let only as many pass in one round of the event loop as there are places, so that each round stays short."""
    await places.acquire()
    asyncio.get_running_loop().call_soon(places.release)
