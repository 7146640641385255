"""Wake-ups by topic. They carry nothing and may be lost, so whoever listens also looks from time to time."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

ADMISSION = "admission"  # The scheduler may now decide differently.
DISPATCH = "dispatch"  # An attempt or a cluster was added, or told to end.
BUILD = "build"  # A job waits for its environment, or no longer does.
TOKENS = "tokens"
CLEANUP = "cleanup"


def job_topic(seq: int) -> str:
    """The job changed, or its log grew."""
    return f"job:{seq}"


def reader_topic(seq: int) -> str:
    """Someone is reading the job's log."""
    return f"reader:{seq}"


def lane_topic(lane: str) -> str:
    """The reason why the lane's jobs wait changed."""
    return f"lane:{lane}"


class Alarm:
    """Rings once for any number of wake-ups, including those that came while nobody waited."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, timeout: float | None = None) -> bool:
        """False if the time ran out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._rung.wait()
        rung = self._rung.is_set()
        self._rung.clear()
        return rung


class Signals:
    def __init__(self) -> None:
        self._alarms: dict[str, set[Alarm]] = defaultdict(set)

    @contextlib.contextmanager
    def listen(self, *topics: str) -> Iterator[Alarm]:
        alarm = Alarm()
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
        for topic in topics:
            for alarm in self._alarms.get(topic, ()):
                alarm.ring()
