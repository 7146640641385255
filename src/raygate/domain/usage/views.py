"""What the native API answers about usage. Plain dataclasses, as in `views`."""

from dataclasses import dataclass, fields
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What attempts were charged, from their admission to their end or to the present."""

    attempts: int
    cpu_hours: float
    gpu_hours: float
    memory_gib_hours: float
    waiting_hours: float
    cost: float


@dataclass(frozen=True, kw_only=True)
class UsageRow(Usage):
    """The usage of one user, project, queue, flavor or metadata value."""

    project: str | None
    """The row's project, or None if the row sums up several."""
    name: str | None
    """The user, project, queue, flavor or metadata value. None for the jobs that lack the metadata key."""


@dataclass(frozen=True, kw_only=True)
class UsageDay(Usage):
    """The usage of one day in UTC."""

    start: datetime


@dataclass(frozen=True, kw_only=True)
class UsageReport:
    """The usage and the cost of a period, by row and by day."""

    start: datetime
    end: datetime
    """The end of the period. Like `start`, it is a midnight in UTC."""
    by: str
    rows: list[UsageRow]
    """The rows, with the highest cost first, then by GPU hours and CPU hours."""
    days: list[UsageDay]
    """The days on which anything was used."""
    total: Usage


@dataclass(frozen=True, kw_only=True)
class BudgetInfo:
    """A project's budget, and how much of it is spent in the current period."""

    project: str
    amount: float
    per: str
    spent: float
    renews_at: datetime
    warning: str
    """A warning once 80% of the budget is spent, and otherwise empty."""


@dataclass(frozen=True, kw_only=True)
class StorageUse:
    """The bytes that the gateway keeps for a project."""

    project: str
    limit: int | None
    used: int
    parts: dict[str, int]
    """The bytes of `used` by kind: files, packages, logs and, if there is a limit, job storage."""


def as_table(report: UsageReport) -> list[list[object]]:
    """Return a usage report as a row of headings and rows of values, for CSV."""
    amounts = [field.name for field in fields(Usage)]
    table: list[list[object]] = [["project", report.by, *amounts]]
    table += [[row.project, row.name, *(getattr(row, name) for name in amounts)] for row in report.rows]
    return [row[1:] if report.by == "project" else row for row in table]
