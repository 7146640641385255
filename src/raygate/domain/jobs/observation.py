"""What is known of an attempt's surroundings when its next step is decided."""

from dataclasses import dataclass
from typing import Any

from raygate.domain.capacity.clusters import Cluster
from raygate.domain.jobs.records import Outcome


@dataclass(frozen=True, kw_only=True)
class RayReport:
    """What Ray says of the attempt's job."""

    driver: dict[str, Any] | None = None
    """Set once the command has begun."""
    reason: str = ""
    """What it is doing, or what holds it up."""
    waits: str | None = None
    """The reason, if it tells what its tasks wait for."""
    doomed: bool = False
    """Its driver cannot start, for that reason, and Ray will go on trying."""
    verdict: Outcome | None = None
    """Set once it has ended."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What the effects of one pass have found. The next pass begins with none, as one after a crash does."""

    trouble: str | None = None
    """Why this pass can get no further."""
    building: bool = False
    prepared: bool = False
    refusal: Outcome | None = None
    submitted: bool = False
    looked: bool = False
    report: RayReport | None = None
    """None after a look if Ray does not know the job."""
    verified: bool = False
    """The cluster has since answered as the same Ray."""
    cancelled: bool = False
    signalled: bool = False
    collected: bool = False
    closed: bool = False
    log_problem: str | None = None
    explanation: str | None = None
    """The error that its command ended with, or what it was doing when it was told to end."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    cluster: Cluster
    ready: bool
    """The cluster's Ray has answered, and the cluster is not being deleted."""
    gone: bool
    """The cluster has been deleted, or given up if it is not ours."""
    owned: bool
    """Deleting the cluster ends its jobs."""
    outage: bool
    """Its back end cannot take jobs."""
    waiting_since: float
    """From then on the start timeout runs."""
    start_timeout: float
    stop_grace: float
    found: Findings
