"""The rows that say what each project with a budget had spent at the last review."""

from typing import NamedTuple

from sqlalchemy import select

from raygate.store.db.database import Tx
from raygate.store.db.tables import budgets

_ALL = select(budgets)


class Spending(NamedTuple):
    first_day: int
    spent: float
    level: int
    """The percentage of its budget that the project has been warned of."""


def every(tx: Tx) -> dict[str, Spending]:
    return {row.project: Spending(row.first_day, row.spent, row.level) for row in tx.execute(_ALL)}


def put(tx: Tx, project: str, spending: Spending) -> None:
    tx.upsert(budgets, project=project, **spending._asdict())
