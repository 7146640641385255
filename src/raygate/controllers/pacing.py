"""Keeping many pollers together under one rate."""

import contextlib
from collections.abc import Iterator


class Pace:
    def __init__(self, per_second: float) -> None:
        self.per_second = per_second
        self.pausing = 0


@contextlib.contextmanager
def pause(least: float, *paces: Pace) -> Iterator[float]:
    """The seconds to wait inside the block: more than `least` if so many wait that a pace would be passed."""
    for pace in paces:
        pace.pausing += 1
    try:
        yield max(least, *(pace.pausing / pace.per_second for pace in paces))
    finally:
        for pace in paces:
            pace.pausing -= 1
