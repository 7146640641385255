"""A cluster as Raygate wants it, and as it records it."""

import hashlib
from dataclasses import dataclass
from typing import Any

from raygate.domain.capacity.kubernetes import KubernetesProfile
from raygate.domain.jobs.pods import Pod
from raygate.domain.model import Model
from raygate.domain.quantities import Resources, total
from raygate.domain.states import Cause, ClusterState
from raygate.domain.views import NodeInfo

COMMAND_RESOURCE = "raygate-command"
UNCLAIMED = ""
"""The `user` of a cluster that is kept warm and has run nothing. It goes to the first user who needs one."""


class NodeGroup(Model):
    name: str
    resources: Resources
    replicas: int
    min_replicas: int
    max_replicas: int
    hosts: int = 1
    """The counts are of nodes, which come and go in sets of this many."""


class ClusterSpec(Model):
    """All that a back end needs to build a cluster. Two jobs may use one cluster only if their specs are equal."""

    project: str
    """Whose code and secrets run on it."""
    guest: str | None = None
    """The other project, if it runs a program that `project` has shared."""
    user: str | None = None
    """The one user whose jobs run on it. None if the project's members share it."""
    backend: str
    flavor: str
    profile: str
    shared: bool
    idle_timeout: float
    head: Resources = {}
    workers: list[NodeGroup] = []
    autoscaling: bool = False
    pod: Pod = Pod()
    """What its job adds to each node. A volume here is one of the profile's, with its name."""

    run_as: str | None = None
    confinement: str | None = None
    """Set if it is confined: a digest of the settings that decide what it may reach."""

    image: str | None = None
    namespace: str | None = None
    queue: str | None = None
    priority_class: str | None = None
    node_labels: dict[str, str] = {}
    tolerations: list[dict[str, Any]] = []
    kubernetes: KubernetesProfile = KubernetesProfile()
    head_apart: bool = False
    """The flavor's nodes have GPUs and the head needs none, so it runs elsewhere."""
    command_gpus: int = 0
    """The GPUs that its job's command sees. It runs on a node that has as many, and so has COMMAND_RESOURCE."""

    @property
    def site(self) -> str:
        """Equal for clusters that a fault of their platform would strike together."""
        return f"{self.backend}/{self.project}/{self.queue or ''}{'/confined' if self.confinement else ''}"

    def shape(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]

    def unclaimed(self) -> "ClusterSpec":
        """Return the spec of a warm cluster that could become this one."""
        return self.model_copy(update={"user": UNCLAIMED})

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
    ray_version: str | None
    checks_tokens: bool | None
    """Whether its Ray has token authentication. Like the version, it is unknown until the cluster is ready."""
    location: str | None
    """Where its back end pointed before it was made. Only a back end that still points there may act on it."""
    misplaced: bool | None
    """No replica's back end points there at present."""
    leftovers: list[str] | None
    """In words: what ended jobs have left on it that holds resources."""


@dataclass(frozen=True, kw_only=True)
class Outage:
    """A back end cannot take a project's jobs, through no fault of theirs."""

    site: str
    backend: str
    project: str
    queue: str | None
    """Set if the back end keeps queues of its own, of which one may be at fault."""
    reason: str
    since: float

    def __str__(self) -> str:
        return f"back end {self.backend} is unavailable: {self.reason}"
