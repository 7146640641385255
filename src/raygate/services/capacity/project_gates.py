"""The projects whose jobs may not start."""

from raygate.domain.config import Config
from raygate.features.usage import budgets
from raygate.services.storage import limit
from raygate.store.db.database import Tx


def held_projects(tx: Tx, config: Config, now: float) -> dict[str, str]:
    """The reason, by project. Without budgets and storage limits this reads nothing."""
    return limit.holds(tx, config) | budgets.holds(tx, config, now)
