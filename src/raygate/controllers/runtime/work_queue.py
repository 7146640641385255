"""A work queue by key: one worker for each key at a time, merged wake-ups, and back-off for a key that fails."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from raygate.controllers.runtime.loops import log_errors
from raygate.domain.backoff import backoff
from raygate.store.db.signals import Wakeup

Key = TypeVar("Key", bound=Hashable)

FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 4.0


class WorkQueue(Generic[Key]):
    """Reconciles each key in a task of its own, so that one that hangs delays no other."""

    def __init__(
        self, tasks: asyncio.TaskGroup, what: str, reconcile: Callable[[Key, bool], Awaitable[float | None]]
    ) -> None:
        """Set up a queue that calls `reconcile(key, changed)`.

        `changed` says that what is stored may have changed. The call returns the seconds until the next, or None if the
        key needs no more.
        """
        self._tasks = tasks
        self._what = what
        self._reconcile = reconcile
        self._wakeups: dict[Key, Wakeup] = {}

    def add(self, key: Key) -> None:
        """Have a key reconciled now, or again after the call that is under way."""
        if key in self._wakeups:
            self._wakeups[key].ring()
        else:
            self._wakeups[key] = Wakeup()
            self._tasks.create_task(self._work(key, self._wakeups[key]))

    async def _work(self, key: Key, wakeup: Wakeup) -> None:
        changed, failures = True, 0
        while True:
            failed, delay = True, None
            with log_errors(f"{self._what} {key}"):
                delay, failed = await self._reconcile(key, changed), False
            if failed:
                failures += 1
                await asyncio.sleep(backoff(failures, FIRST_BACKOFF, _LONGEST_BACKOFF))
                changed = True
                continue
            changed, failures = await wakeup.wait(delay or 0), 0
            if delay is None and not changed:
                del self._wakeups[key]
                return
