"""What the native API answers and the SDK returns. Plain dataclasses, so that the CLI starts quickly."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, TypeVar

from raygate.domain.groups.views import Members
from raygate.domain.jobs.gates import Gate
from raygate.domain.states import Cause, ClusterState, JobState, QueueMode, Role

T = TypeVar("T")

PREVIOUS_WRITER = "X-Raygate-Previous-Writer"
"""The header that names, percent-encoded, the other user whose file or secret a request has replaced or removed."""


@dataclass(frozen=True, kw_only=True)
class Page(Generic[T]):
    """One page of a list. `next_cursor` leads to the next page, and is None on the last."""

    items: list[T]
    next_cursor: str | None = None


@dataclass(frozen=True, kw_only=True)
class Identity:
    """The caller's user, project and role, with the gateway's version and its limits on uploads."""

    user: str
    project: str
    role: Role
    version: str
    max_package_size: int
    max_unpacked_size: int
    max_file_size: int
    max_manifest_size: int
    """The most bytes that the list of files in a patch upload may take."""
    config_problem: str | None = None
    """Why the latest change of the configuration was refused, leaving the old settings in force. Only for operators."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What a job's own code last reported."""

    fraction: float | None
    message: str


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A job and its current state."""

    id: str
    project: str
    user: str
    command: str
    state: JobState
    reason: str
    """Why the job waits, what it is doing, or why it ended as it did."""
    cause: Cause | None
    exit_code: int | None
    """The command's exit code, which is negative if a signal ended it."""
    queue: str
    priority: int
    position: int | None
    """A queued job's place in its queue, from 1: by priority, then by its user's turn, then by arrival."""
    attempts: int
    cluster: str | None
    program: str | None
    """The program that it runs, as PROJECT/NAME@VERSION."""
    progress: Progress | None
    created_at: datetime
    changed_at: datetime
    """When the state or the reason last changed."""
    started_at: datetime | None
    ended_at: datetime | None
    spec: dict[str, Any]
    """The job's spec as it was submitted. Only the submitter sees the values of `env_vars`."""
    group: str | None = None
    """The id of the array or pipeline that the job is a member of, if any."""
    members: Members | None = None
    """A summary of the job's members, if it is an array or a pipeline."""
    rerun_of: str | None = None
    """The id of the job that this one is a rerun of, if any."""
    retries_used: int = 0
    gates: list[Gate] = field(default_factory=list)
    """While queued: what it waits for apart from quota, such as "hold", "dependencies" or "build"."""
    expected_start: datetime | None = None
    """When a queued job is expected to start, or None if that cannot be estimated."""
    expected_start_basis: str | None = None
    """What `expected_start` is based on: `time_limits` if every job ahead is assumed to run up to its limit, and
    otherwise `past_runs`.
    """


@dataclass(frozen=True, kw_only=True)
class AttemptInfo:
    """One try at running a job."""

    number: int
    cluster: str
    flavor: str
    charge: dict[str, float]
    admitted_at: datetime
    dispatched_at: datetime | None
    """When its cluster was ready and Ray was given the job."""
    started_at: datetime | None
    ended_at: datetime | None
    cause: Cause | None
    exit_code: int | None
    reason: str
    log_size: int
    last_output_at: datetime | None = None
    """When its log last grew. None if it has printed nothing."""
    log_problem: str | None = None
    """Why the end of its log may be missing. None if all of it was fetched."""


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened, as the stream and a job's history give it.

    Only a job's event has `job`, and the job's `state`, `attempt` and `cause` as they are after it.
    """

    cursor: str | None
    """Give it as `after` to read on in the stream from here. None in a job's history."""
    type: str
    """What happened, such as "started" or "failed" for a job, or "schedule.refused". Later versions may add types."""
    at: datetime
    project: str
    kind: str
    """The kind of thing that the event is about: "job", "schedule", "backend" or "project"."""
    name: str
    """The name of the thing that the event is about."""
    job: str | None
    user: str | None
    """Who submitted the job, or set the schedule."""
    state: JobState | None
    attempt: int | None
    cause: Cause | None
    message: str


@dataclass(frozen=True, kw_only=True)
class PackedFile:
    """A local file that a job would get."""

    source: str
    """The folder, archive or module that it comes from."""
    name: str
    size: int
    upload: bool
    """Whether the file would be uploaded. False if the gateway has it already."""


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What would happen to a job if it were submitted now."""

    queue: str
    profile: str
    priority: int
    flavor: str
    charge: dict[str, float]
    starts_now: bool
    reason: str
    files: list[PackedFile] = field(default_factory=list)
    """The local files that the job would get. The SDK fills this in, since the gateway sees no local files."""
    preempts: list[str] = field(default_factory=list)
    """The jobs that would be preempted for this one. Those of a project that the caller cannot see are not named."""


@dataclass(frozen=True, kw_only=True)
class QuotaUse:
    """A queue's quota of one resource on one flavor, and how much of it is in use."""

    flavor: str
    resource: str
    nominal: float
    used: float
    borrowed: float
    lent: float = 0
    """This queue's share of what the other queues of its cohort have borrowed."""


@dataclass(frozen=True, kw_only=True)
class OutageInfo:
    """A flavor whose back end cannot take a project's jobs. They wait, or run on another flavor."""

    flavor: str
    project: str
    reason: str
    since: datetime


@dataclass(frozen=True, kw_only=True)
class QueueInfo:
    """A queue, with its quota and the numbers of its waiting and running jobs."""

    name: str
    cohort: str | None
    mode: QueueMode
    waiting: int
    running: int
    quota: list[QuotaUse]
    outages: list[OutageInfo] = field(default_factory=list)
    configured: bool = True
    """False for a queue that has left the configuration, and still has jobs."""


@dataclass(frozen=True, kw_only=True)
class NodeInfo:
    """One of a cluster's pods, or its local process."""

    name: str
    group: str
    status: str
    host: str | None


@dataclass(frozen=True, kw_only=True)
class ClusterInfo:
    """A Ray cluster that the gateway runs jobs on."""

    name: str
    project: str
    backend: str
    flavor: str
    profile: str
    shared: bool
    state: ClusterState
    reason: str
    resources: dict[str, float]
    nodes: list[NodeInfo]
    jobs: int
    created_at: datetime
    idle_since: datetime | None
    ray_version: str | None = None
    warnings: list[str] = field(default_factory=list)
    """Problems of the cluster, such as a Ray that is too old or has no token authentication."""
    user: str | None = None
    """The one user whose jobs run on it. None if the project's members share it, or nobody has used it yet."""


@dataclass(frozen=True, kw_only=True)
class ProgramInfo:
    """One version of a program."""

    project: str
    name: str
    version: int
    description: str
    arguments_schema: dict[str, Any] | None
    spec: dict[str, Any] | None
    """The program's job spec. It is shown only within its own project, and without the values of `env_vars`."""
    shared_with: list[str]
    created_by: str
    created_at: datetime


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """One of a project's files."""

    name: str
    size: int
    updated_by: str
    updated_at: datetime
    job: str | None = None
    """The id of the job that wrote it, which may have been removed since."""


@dataclass(frozen=True, kw_only=True)
class SecretInfo:
    """A secret, without its value."""

    name: str
    updated_by: str
    updated_at: datetime
    mine: bool = False
    """Whether it is the caller's personal secret, and not the project's."""


@dataclass(frozen=True, kw_only=True)
class TokenInfo:
    """An access token."""

    id: str
    user: str
    project: str
    role: Role
    created_at: datetime
    expires_at: datetime | None
    token: str | None = None
    """The token itself. It is given only once, when the token is made."""


@dataclass(frozen=True, kw_only=True)
class AuditEntry:
    """One entry of the audit trail: who did what, and to what."""

    at: datetime
    project: str
    user: str
    action: str
    target: str
