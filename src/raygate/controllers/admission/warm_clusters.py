"""Starts the clusters that profiles keep warm ahead of need."""

import logging

from raygate.domain.capacity.clusters import UNCLAIMED, ClusterSpec
from raygate.domain.capacity.placement import place
from raygate.domain.capacity.planning import Submitter
from raygate.domain.config import Config
from raygate.domain.errors import Invalid
from raygate.domain.jobs.specs import JobSpec
from raygate.services.gateway import Gateway
from raygate.services.jobs import lifecycle
from raygate.store.capacity import clusters
from raygate.store.db.database import Tx

log = logging.getLogger(__name__)

INTERVAL = 30.0


def is_kept_warm(config: Config, spec: ClusterSpec) -> bool:
    """Return whether a cluster is the one that its profile keeps warm for its project."""
    profile = config.profiles.get(spec.profile)
    try:
        return bool(profile and spec.project in profile.keep_warm and _plan(config, spec.profile, spec.project) == spec)
    except Invalid:
        return False


def start_missing(tx: Tx, gateway: Gateway) -> None:
    """Add a cluster for each profile and project that should have a warm one and has none."""
    for name, profile in gateway.config.profiles.items():
        for project in profile.keep_warm:
            try:
                spec = _plan(gateway.config, name, project)
            except Invalid as refusal:
                log.warning("profile %s cannot keep a cluster warm for project %s: %s", name, project, refusal)
                continue
            if not clusters.lock_usable(tx, spec):
                lifecycle.add_cluster(tx, gateway, spec, idle=True)


def _plan(config: Config, profile: str, project: str) -> ClusterSpec:
    """Return the cluster of a job that asks for nothing but the profile."""
    spec = JobSpec.parse({"command": "true", "profile": profile})
    options = place(config, spec, project, project, Submitter(UNCLAIMED, is_trusted=config.embedded)).options
    return next(iter(options.values())).cluster
