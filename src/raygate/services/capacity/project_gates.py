"""Finds the projects whose jobs may not start."""

from collections.abc import Iterable

from raygate.domain.config import Config
from raygate.services.gateway import Feature
from raygate.services.storage import limit
from raygate.store.db.database import Tx


def gated_projects(tx: Tx, features: Iterable[Feature], config: Config, now: float) -> dict[str, str]:
    """Return why each project's jobs may not start: its storage limit, or the gate of a feature.

    Without budgets and storage limits this reads nothing.
    """
    reasons = limit.holds(tx, config)
    for gate in (gate for feature in features for gate in feature.admission_gates):
        reasons |= gate(tx, config, now)
    return reasons
