"""A log as it is recorded. Its bytes are in the blob store."""

from dataclasses import dataclass

DRIVER = "driver"
WORKERS = "workers"
RAY = "ray"
"""What Ray and the platform said of a failed attempt."""
STACKS = "stacks"
"""As JSON: those that were taken before a timeout."""


@dataclass(frozen=True, kw_only=True)
class LogRecord:
    job: int
    attempt: int
    source: str = DRIVER
    """Whose output it is. An attempt has one log for each source."""
    size: int = 0
    source_offset: int = 0
    """How much of the source those bytes came from. Masking makes the two differ."""
    gap_start: int = 0
    gap_end: int = 0
    """The bytes from gap_start to gap_end are no longer kept."""
    problem: str | None = None
    """Why its end may be missing."""
    grew_at: float | None = None
    closed_at: float | None = None
    """From then on it does not grow."""

    @property
    def prefix(self) -> str:
        """Of its blobs."""
        return f"{job_prefix(self.job)}/{self.attempt}" + ("" if self.source == DRIVER else f".{self.source}")


def job_prefix(seq: int) -> str:
    """Of the blobs of all of a job's logs."""
    return f"logs/{seq}"


def describe_log_problem(problem: str) -> str:
    return f"the end of its log may be missing: {problem}"
