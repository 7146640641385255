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
    project: str | None
    """None where a row sums up several projects."""
    name: str | None
    """The user, project, queue, flavor or metadata value. None for the jobs that lack the metadata key."""


@dataclass(frozen=True, kw_only=True)
class UsageDay(Usage):
    start: datetime


@dataclass(frozen=True, kw_only=True)
class UsageReport:
    start: datetime
    end: datetime
    """Both are midnights in UTC."""
    by: str
    rows: list[UsageRow]
    """The highest cost first, then by GPU hours and CPU hours."""
    days: list[UsageDay]
    """Those on which anything was used."""
    total: Usage


@dataclass(frozen=True, kw_only=True)
class BudgetInfo:
    project: str
    amount: float
    per: str
    spent: float
    renews_at: datetime
    warning: str
    """Empty below 80%."""


@dataclass(frozen=True, kw_only=True)
class StorageUse:
    """The bytes that the gateway keeps for a project."""

    project: str
    limit: int | None
    used: int
    parts: dict[str, int]
    """`used`, by kind: files, packages, logs and, if there is a limit, job storage."""


def as_table(report: UsageReport) -> list[list[object]]:
    """A report's headings and rows, for CSV."""
    amounts = [field.name for field in fields(Usage)]
    table: list[list[object]] = [["project", report.by, *amounts]]
    table += [[row.project, row.name, *(getattr(row, name) for name in amounts)] for row in report.rows]
    return [row[1:] if report.by == "project" else row for row in table]
