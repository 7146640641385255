"""Wake-ups by topic. They carry a key at most and may be lost, so whoever listens also looks from time to time."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from raygate.domain.jobs.logs import DRIVER

ADMISSION = "admission"  # The scheduler may now decide differently: by queue, for that queue's cohort alone.
LEASES = "leases"  # By name: a lease is free, or its cluster was added or removed.
REPLICAS = "replicas"  # One has come or gone.
BUILD = "build"  # A job waits for its environment, or no longer does.
CONFIG = "config"
TOKENS = "tokens"
CLEANUP = "cleanup"


def keyed(topic: str, key: object) -> str:
    """A wake-up of the topic that names what has changed."""
    return f"{topic}/{key}"


def cluster_topic(name: str) -> str:
    """The cluster's row changed."""
    return f"cluster:{name}"


def attempts_topic(cluster: str) -> str:
    """By job: an attempt on the cluster was added, or told to end."""
    return f"attempts:{cluster}"


def job_topic(seq: int) -> str:
    """The job changed, or its log grew."""
    return f"job:{seq}"


def reader_topic(seq: int, source: str = DRIVER) -> str:
    """Someone is reading that log of the job."""
    return f"reader:{seq}" if source == DRIVER else f"reader:{seq}:{source}"


def copied_topic(seq: int) -> str:
    """The job's workers' log has been brought up to date for a reader."""
    return f"copied:{seq}"


def lane_topic(lane: str) -> str:
    """The reason why the lane's jobs wait changed."""
    return f"lane:{lane}"


class Wakeup:
    """Rings once for any number of wake-ups, including those that came while nobody waited."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()
        self._keys: set[str] = set()

    def ring(self, key: str = "") -> None:
        self._keys.add(key)
        self._rung.set()

    def take_keys(self) -> set[str]:
        """Return and clear the keys of the wake-ups since the last call. One without a key gives ""."""
        keys, self._keys = self._keys, set()
        return keys

    async def wait(self, timeout: float | None = None) -> bool:
        """Wait for a wake-up. Returns False if the timeout passed first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._rung.wait()
        rung = self._rung.is_set()
        self._rung.clear()
        return rung


class Signals:
    def __init__(self) -> None:
        self._alarms: dict[str, set[Wakeup]] = defaultdict(set)

    @contextlib.contextmanager
    def listen(self, *topics: str) -> Iterator[Wakeup]:
        alarm = Wakeup()
        for topic in topics:
            self._alarms[topic].add(alarm)
        try:
            yield alarm
        finally:
            for topic in topics:
                self._alarms[topic].discard(alarm)
                if not self._alarms[topic]:
                    del self._alarms[topic]

    def deliver(self, topics: Iterable[str]) -> None:
        for topic, _, key in (topic.partition("/") for topic in topics):
            for alarm in self._alarms.get(topic, ()):
                alarm.ring(key)
