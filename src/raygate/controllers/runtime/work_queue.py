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
    """Each key has a task of its own, so that one that hangs delays no other."""

    def __init__(
        self, tasks: asyncio.TaskGroup, what: str, reconcile: Callable[[Key, bool], Awaitable[float | None]]
    ) -> None:
        """`reconcile` is told whether what is stored may have changed, and returns when to call it again, if ever."""
        self._tasks = tasks
        self._what = what
        self._reconcile = reconcile
        self._alarms: dict[Key, Wakeup] = {}

    def add(self, key: Key) -> None:
        if key in self._alarms:
            self._alarms[key].ring()
        else:
            self._alarms[key] = Wakeup()
            self._tasks.create_task(self._work(key, self._alarms[key]))

    async def _work(self, key: Key, alarm: Wakeup) -> None:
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
            changed, failures = await alarm.wait(delay or 0), 0
            if delay is None and not changed:
                del self._alarms[key]
                return
