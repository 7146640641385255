"""The stack traces of a job's processes, as the API answers them and the SDK returns them."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Stack:
    """One stack trace, and the processes that have it."""

    processes: list[str]
    """The processes that have this stack trace, each written like "actor Trainer, pid 812, node 10.0.0.5"."""
    text: str
    """Each thread with its frames, the innermost first. It has no values of variables."""


@dataclass(frozen=True, kw_only=True)
class Stacks:
    """The stack traces of a job's processes at one moment."""

    taken_at: datetime | None
    kept: bool
    """True if the traces are not live, but were saved shortly before the job's time limit."""
    stacks: list[Stack]
    problems: list[str]
    """Why some or all traces are missing."""
