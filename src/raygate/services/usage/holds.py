"""The projects whose jobs may not start."""

from raygate.domain.config import Config
from raygate.services.usage import budgets, storage_limit
from raygate.store.database import Tx


def held_projects(tx: Tx, config: Config, now: float) -> dict[str, str]:
    """The reason, by project. Without budgets and storage limits this reads nothing."""
    return storage_limit.holds(tx, config) | budgets.holds(tx, config, now)
