"""The way to a cluster's Ray, which the cluster's reconciler opens and closes."""

from dataclasses import dataclass

from raygate.controllers.attempts.diagnostics import Diagnostics
from raygate.controllers.clusters.poller import JobPoller
from raygate.controllers.logs.worker_files import WorkerFiles
from raygate.rayclient.client import RayClient
from raygate.rayclient.errors import RayUnreachable


@dataclass(frozen=True)
class RaySession:
    """A client of one Ray, with the caches that all of the cluster's attempts share."""

    ray: RayClient
    poller: JobPoller
    diagnostics: Diagnostics
    worker_files: WorkerFiles


@dataclass
class RayConnection:
    session: RaySession | None = None
    """Set once Ray has answered, and for as long as the cluster is within reach and is not being deleted."""

    def require(self) -> RaySession:
        """Return the open session, or raise RayUnreachable."""
        if self.session is None:
            raise RayUnreachable("the gateway has closed its connection to it")
        return self.session
