"""What an event is about."""

from typing import NamedTuple

JOB = "job"


class Subject(NamedTuple):
    project: str
    """Whose members may read the event."""
    kind: str
    """Such as job, schedule, backend or project."""
    name: str
    user: str | None = None
    """Whom it belongs to, if anybody."""
