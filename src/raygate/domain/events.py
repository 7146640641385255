"""What an event is about."""

from typing import NamedTuple

JOB = "job"


class Subject(NamedTuple):
    """The job, schedule or other thing that an event is about."""

    project: str
    """The project whose members may read the event."""
    kind: str
    """The kind of thing, such as job, schedule, backend or project."""
    name: str
    user: str | None = None
    """The user whom the thing belongs to, if any."""
