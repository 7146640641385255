"""The seam between the one job lifecycle and the places that clusters come from."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.capacity.planning import BackendRules
from raygate.domain.config import Config
from raygate.domain.states import Cause
from raygate.domain.views import NodeInfo
from raygate.rayclient.endpoint import Endpoint


class Phase(Enum):
    ABSENT = auto()
    QUEUED = auto()  # The platform holds it back until there is room. No start timeout runs meanwhile.
    STARTING = auto()
    UP = auto()  # Its dashboard is worth asking. The caller decides when Ray is ready.
    FAILED = auto()  # For good; the caller deletes it.


@dataclass(frozen=True, kw_only=True)
class ClusterStatus:
    phase: Phase
    reason: str = ""
    """In the platform's own words where it has any."""
    cause: Cause | None = None
    """If FAILED and the platform tells: PREEMPTED or OUT_OF_MEMORY."""
    wants_room: bool = False
    """Releasing an idle cluster of this back end might let it start."""
    awaits_platform: bool = False
    """It is STARTING, and the next move is the platform's own. No start timeout runs meanwhile."""
    nodes: list[NodeInfo] = field(default_factory=list)
    lost_workers: dict[str, str] = field(default_factory=dict)
    """The latest workers that it has lost, each with a sentence for the events of its jobs."""
    endpoint: Endpoint | None = None
    """Set when UP."""
    serve_endpoint: Endpoint | None = None
    """Its Serve proxy, where the back end knows the way there."""
    job_env: dict[str, str] = field(default_factory=dict)
    """Environment variables that its jobs need."""
    gpus: list[str] | None = None
    """The indexes or UUIDs of its GPUs, if its nodes can also see those of other clusters."""
    moved_mounts: dict[str, str] = field(default_factory=dict)
    """Where its job's mounts really are, by their paths, if it could not put them there."""
    caches_downloads: bool = False
    """Its pip and uv caches outlive it, so Ray should not turn them off."""


class Backend(Protocol):
    """Every method may be repeated. One that cannot reach its platform raises Unavailable and is tried again."""

    owns_clusters: bool
    """Whether `delete` really ends a cluster."""

    async def location(self) -> str | None:
        """Where its clusters are, as this replica sees it. None if `observe` could never take another for them."""

    async def check(self, spec: ClusterSpec) -> None:
        """Raises Unavailable, with the reason, if no cluster of the spec's site could take a job now."""

    async def ensure(self, name: str, spec: ClusterSpec, token: str) -> None:
        """Begin to create the cluster, unless it exists. Raises Invalid only if the spec itself is at fault."""

    async def observe(self, name: str, spec: ClusterSpec, token: str) -> ClusterStatus:
        """Called several times a second for each cluster, so it answers from memory where it can."""

    async def delete(self, name: str, spec: ClusterSpec | None) -> bool:
        """Begin to remove the cluster. True once nothing of it can still be running.

        An orphan, which `names` has just listed, comes without a spec.
        """

    async def names(self) -> set[str]:
        """The clusters that this gateway has created here, so that forgotten ones can be removed."""

    async def close(self) -> None:
        """Let go of connections. Clusters stay."""


@dataclass
class GatewayHost:
    """What the gateway has on its machine beside its data folder. Jobs on that machine are kept from it."""

    config_file: Path | None = None
    port: int = 0
    storage_folders: set[tuple[str, str]] = field(default_factory=set)
    """Each project and folder in which storage has been made, also under an earlier configuration."""


@dataclass(frozen=True)
class BackendContext:
    """What the gateway gives each back end that it builds."""

    config: Callable[[], Config]
    """Returns the current configuration, which a reload replaces."""
    gateway_id: str
    """Tells this gateway's clusters from those of another on the same platform."""
    data_dir: Path
    host: GatewayHost = field(default_factory=GatewayHost)


class BackendFactory(BackendRules):
    """The base of every back end's settings. It adds `build`, whose result the domain may not know."""

    @abstractmethod
    def build(self, context: BackendContext) -> Backend:
        """Make the back end, without I/O. Import its libraries here, so that reading a configuration needs none."""
