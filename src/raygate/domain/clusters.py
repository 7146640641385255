"""A cluster as Raygate wants it, and as it records it."""

import hashlib
from dataclasses import dataclass
from typing import Any

from raygate.domain.backend_config import KubernetesProfile
from raygate.domain.model import Model
from raygate.domain.quantities import Resources, total
from raygate.domain.states import Cause, ClusterState
from raygate.domain.views import NodeInfo


class NodeGroup(Model):
    name: str
    resources: Resources
    replicas: int
    min_replicas: int
    max_replicas: int


class ClusterSpec(Model):
    """All that a back end needs to build a cluster. Two jobs may use one cluster only if their specs are equal."""

    project: str
    """Whose code and secrets run on it."""
    guest: str | None = None
    """The other project, if it runs a program that `project` has shared."""
    backend: str
    flavor: str
    profile: str
    shared: bool
    idle_timeout: float
    head: Resources = {}
    workers: list[NodeGroup] = []
    autoscaling: bool = False

    run_as: str | None = None

    image: str | None = None
    namespace: str | None = None
    queue: str | None = None
    priority_class: str | None = None
    node_labels: dict[str, str] = {}
    tolerations: list[dict[str, Any]] = []
    kubernetes: KubernetesProfile = KubernetesProfile()

    def shape(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]

    def node_sizes(self) -> list[Resources]:
        return [self.head, *(group.resources for group in self.workers if group.max_replicas)]

    def largest(self) -> Resources:
        """The whole cluster with every group at its most."""
        groups = (
            {name: amount * group.max_replicas for name, amount in group.resources.items()}
            for group in self.workers
            if group.max_replicas
        )
        return total([self.head, *groups])


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str
    """A DNS label of at most 50 characters, never used twice."""
    spec: ClusterSpec
    state: ClusterState
    reason: str
    cause: Cause | None
    """Once it is deleting: the cause with which any attempt still on it ends."""
    session: str | None
    """Ray's session name when it became ready. Another name means another head, which knows none of our jobs."""
    nodes: list[NodeInfo]
    sealed: str
    """Its Ray token, encrypted."""
    created_at: float
    ready_at: float | None
    idle_since: float | None
