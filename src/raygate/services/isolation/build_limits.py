"""Limits how many environment builds run at once in one process."""

import asyncio
import weakref

from raygate.backends.local.environments.cache import EnvironmentCache

_READING_AT_ONCE = 4


class BuildLimits:
    def __init__(self, parallel_builds: int) -> None:
        self.reading = asyncio.Semaphore(_READING_AT_ONCE)
        self.building = asyncio.Semaphore(parallel_builds)
        self.newly_built: asyncio.Queue[tuple[EnvironmentCache, str]] = asyncio.Queue()
        self._by_key: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def lock_for(self, key: str) -> asyncio.Lock:
        """Return the lock for one environment. Take it before `building`, so that waiting for it uses no build slot."""
        return self._by_key.setdefault(key, asyncio.Lock())
