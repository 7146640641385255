"""Whether this replica's controllers still get through their passes."""

import contextlib
import time
from collections.abc import Iterator

STALLED_SECONDS = 60.0


class LoopHealth:
    """Those of one controller, which makes one at least `every` so many seconds."""

    def __init__(self, every: float, vital: bool) -> None:
        self.vital = vital
        self._every = every
        self._ended_at = self._succeeded_at = time.monotonic()

    def ended(self, *, well: bool) -> None:
        self._ended_at = time.monotonic()
        if well:
            self._succeeded_at = self._ended_at

    @property
    def lag(self) -> float:
        """The seconds by which a pass that succeeds is overdue."""
        return max(0.0, time.monotonic() - self._succeeded_at - self._every)

    @property
    def hangs(self) -> bool:
        return time.monotonic() - self._ended_at - self._every > STALLED_SECONDS


class Progress:
    def __init__(self) -> None:
        self.controllers: dict[str, LoopHealth] = {}

    @contextlib.contextmanager
    def watch(self, controller: str, every: float, *, vital: bool) -> Iterator[LoopHealth]:
        """While a `vital` one hangs, the replica is not ready. The others' passes may take long for good reasons."""
        passes = self.controllers[controller] = LoopHealth(every, vital)
        try:
            yield passes
        finally:
            if self.controllers.get(controller) is passes:
                del self.controllers[controller]
