"""Finds the projects whose jobs may not start."""

from collections.abc import Iterable

from raygate.domain.config import Config
from raygate.domain.jobs.gates import Gate, in_order
from raygate.services.gateway import Feature
from raygate.services.storage import limit
from raygate.store.db.database import Tx


def project_gates(tx: Tx, features: Iterable[Feature], config: Config, now: float) -> dict[str, dict[Gate, str]]:
    """Return the gates that are set on each project, with their reasons: its storage limit, and those of features.

    Without budgets and storage limits this reads nothing.
    """
    reasons = {gate: find(tx, config, now) for feature in features for gate, find in feature.admission_gates.items()}
    reasons[Gate.STORAGE_LIMIT] = limit.over_limit(tx, config)
    found: dict[str, dict[Gate, str]] = {}
    for gate in in_order(reasons):
        for project, reason in reasons[gate].items():
            found.setdefault(project, {})[gate] = reason
    return found


def gated_projects(tx: Tx, features: Iterable[Feature], config: Config, now: float) -> dict[str, str]:
    """Return why each gated project's jobs may not start: the reason of its first gate."""
    return {project: next(iter(gates.values())) for project, gates in project_gates(tx, features, config, now).items()}
