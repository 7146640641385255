"""What the builds of one process share, so that only a few run at a time."""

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
        """A job that waits for another's build of the same environment takes no turn meanwhile."""
        return self._by_key.setdefault(key, asyncio.Lock())
