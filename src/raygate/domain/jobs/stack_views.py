"""Where a job's processes are, as the API answers it and the SDK returns it."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Stack:
    processes: list[str]
    """All that are at this place, such as "actor Trainer, pid 812, node 10.0.0.5"."""
    text: str
    """Each thread with its frames, the innermost first. It has no values of variables."""


@dataclass(frozen=True, kw_only=True)
class Stacks:
    taken_at: datetime | None
    kept: bool
    """They were taken earlier, shortly before the job's time limit."""
    stacks: list[Stack]
    problems: list[str]
    """Why some or all are missing."""
