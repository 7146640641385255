"""Tracks whether this replica's controllers finish their passes on time, for `/readyz` and the lag metric."""

import contextlib
import time
from collections.abc import Iterator

STALLED_SECONDS = 60.0


class LoopHealth:
    """When one loop last finished a pass, and when its next pass is due."""

    def __init__(self, every: float, vital: bool) -> None:
        self.vital = vital
        self._every = every
        self._pass_due_at = self._success_due_at = time.monotonic() + every

    def ended(self, *, well: bool, next_in: float = 0) -> None:
        """Record the end of a pass. The next is due after the usual interval, or after `next_in` if that is longer."""
        self._pass_due_at = time.monotonic() + max(self._every, next_in)
        if well:
            self._success_due_at = self._pass_due_at

    @property
    def lag(self) -> float:
        """The seconds by which a successful pass is overdue."""
        return max(0.0, time.monotonic() - self._success_due_at)

    @property
    def hangs(self) -> bool:
        """Whether a pass, successful or not, is overdue by more than STALLED_SECONDS."""
        return time.monotonic() - self._pass_due_at > STALLED_SECONDS


class Loops:
    """The health of every loop that runs on this replica."""

    def __init__(self) -> None:
        self._names: dict[LoopHealth, str] = {}

    @property
    def controllers(self) -> dict[str, LoopHealth]:
        """Each controller's loop, by name. Of loops that share a name, such as the clusters', the one most overdue."""
        return {self._names[loop]: loop for loop in sorted(self._names, key=lambda loop: loop.lag)}

    @contextlib.contextmanager
    def watch(self, controller: str, every: float, *, vital: bool) -> Iterator[LoopHealth]:
        """Track a loop for the length of the block. While a `vital` loop hangs, the replica is not ready."""
        loop = LoopHealth(every, vital)
        self._names[loop] = controller
        try:
            yield loop
        finally:
            del self._names[loop]
