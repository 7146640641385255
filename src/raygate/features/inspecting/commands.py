"""Runs a command on a job's cluster, as a Ray job beside the attempt's own that lasts as long as its request."""

import asyncio
import contextlib
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

from raygate.domain.access.callers import Caller
from raygate.domain.capacity.clusters import Cluster
from raygate.domain.errors import Conflict, Forbidden, LimitReached, Unavailable
from raygate.domain.jobs.records import Attempt, Job
from raygate.domain.masking import Replacer, mask_text, masks
from raygate.domain.quantities import format_duration
from raygate.domain.states import ClusterState, Role
from raygate.rayclient.cancel import cancel
from raygate.rayclient.client import RayClient, RayJob
from raygate.rayclient.companions import command_beside
from raygate.rayclient.driver_log import DriverLog
from raygate.rayclient.endpoint import Endpoint
from raygate.rayclient.errors import LogMissing, RayRefused, RayUnreachable
from raygate.rayclient.log_writer import RUNNING
from raygate.services.capacity.cluster_access import observe
from raygate.services.gateway import Gateway
from raygate.services.job_lookup import find
from raygate.services.jobs import outcomes
from raygate.services.jobs.jobs import env_values
from raygate.store.access import audit
from raygate.store.capacity import clusters
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts, kept_clusters

MOST_AT_ONCE = 16
"""For one project, on one replica."""
_START_SECONDS = 120.0
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 2.0
_LAST_OUTPUT_SECONDS = 3.0
_STOP_SECONDS = 10.0
_LONGEST_AUDITED = 500
_RAYS_FIRST_LINE = re.compile(rb"\A[^\n]*Runtime env is setting up\.[^\n]*\n")

_running: Counter[str] = Counter()
_stopping: set[asyncio.Task[None]] = set()


@dataclass(frozen=True)
class Target:
    """An attempt beside which the caller may run a command."""

    job: Job
    attempt: Attempt
    endpoint: Endpoint
    hidden: list[str]


async def authorize(gateway: Gateway, caller: Caller, job_id: str, command: str) -> Target:
    """Check that the caller may run a command on the job's cluster now, and record it in the audit log."""

    def read(tx: Tx) -> tuple[Job, Attempt, Cluster, str | None]:
        job = find(tx, caller, job_id)
        caller.require(Role.MEMBER, "run commands on a job's cluster")
        if job.user != caller.user:
            caller.require(Role.ADMIN, "run commands on the cluster of another user's job")
        if job.is_guest:
            raise Forbidden(f"job {job.id} runs a program of project {job.owner}, whose cluster is not shared")
        attempt, sealed = _attempt_in_place(tx, job.seq) or (None, None)
        cluster = clusters.get(tx, attempt.cluster) if attempt else None
        if attempt is None or cluster is None or cluster.state is not ClusterState.READY:
            raise Conflict(_why_not(job))
        return job, attempt, cluster, sealed

    job, attempt, cluster, sealed = await gateway.db.read(read)
    _check_room(job.project)
    if (endpoint := (await observe(gateway, cluster)).endpoint) is None:
        raise Unavailable(f"cluster {cluster.name} cannot be reached from this replica; try again")
    given, private = list(gateway.vault.open(sealed).values()) if sealed else [], env_values(gateway, job)
    audited = mask_text(command, [*given, *private])[:_LONGEST_AUDITED]
    await gateway.db.write(audit.record, caller, "job.exec", f"{job.id}: {audited}")
    is_own = job.user == caller.user and not job.program
    return Target(job, attempt, endpoint, given if is_own else [*given, *private])


async def run(gateway: Gateway, target: Target, command: str) -> AsyncGenerator[bytes | int]:
    """Yield what the command prints, masked, and last its exit code. While it is silent, yield empty bytes."""
    try:
        async with _session(target) as (ray, unended):
            if (beside := await ray.job(target.attempt.submission_id)) is None:
                raise Conflict(f"cluster {target.attempt.cluster} no longer knows job {target.job.id}")
            body = await command_beside(ray, beside, command)
            unended.append(body["submission_id"])
            await ray.submit(body)
            announcement = f"Running entrypoint for job {body['submission_id']}: {body['entrypoint']}\n"
            masker, has_begun = Replacer(masks(target.hidden) | {announcement.encode(): b""}), False
            async for item in _follow(gateway, target, ray, body["submission_id"]):
                if isinstance(item, bytes):
                    yield masker.feed(item if has_begun else _RAYS_FIRST_LINE.sub(b"", item))
                    has_begun |= bool(item)
                else:
                    unended.clear()
                    yield masker.finish()
                    yield _exit_code(target, item)
    except (RayUnreachable, RayRefused) as error:
        reason = mask_text(str(error), target.hidden)
        raise Unavailable(f"cluster {target.attempt.cluster} failed to run the command: {reason}") from None


def _attempt_in_place(tx: Tx, seq: int) -> tuple[Attempt, str | None] | None:
    """Return the job's attempt and its encrypted variables, if it runs or its cluster is kept."""
    if live := attempts.live_of_job(tx, seq):
        return (live, live.sealed) if live.started_at else None
    kept = kept_clusters.get(tx, seq)
    return (attempts.of_job(tx, seq)[-1], kept.sealed) if kept else None


def _why_not(job: Job) -> str:
    if not job.state.ended:
        return f"job {job.id} is {job.state}, with no command of its own running on a cluster"
    return f"job {job.id} has {job.state}, and its cluster is not kept; --keep-on-failure keeps that of a failed job"


def _check_room(project: str) -> None:
    if _running[project] >= MOST_AT_ONCE:
        raise LimitReached(f"project {project} runs {MOST_AT_ONCE} commands through exec already; let one end")


@contextlib.asynccontextmanager
async def _session(target: Target) -> AsyncIterator[tuple[RayClient, list[str]]]:
    """Yield a Ray client, and a list for the submission ids that are to be stopped when the block ends."""
    _check_room(project := target.job.project)
    _running[project] += 1
    ray, unended = RayClient(target.endpoint), list[str]()
    try:
        yield ray, unended
    finally:
        _running[project] -= 1
        # In a task of its own, since a request whose client has left is cancelled at every await.
        _stopping.add(task := asyncio.create_task(_stop_and_close(ray, unended)))
        task.add_done_callback(_stopping.discard)


async def _stop_and_close(ray: RayClient, unended: list[str]) -> None:
    """Stop these commands, and close the client. If that fails, the sweep stops them after their attempt."""
    with contextlib.suppress(RayUnreachable, RayRefused, TimeoutError):
        async with ray, asyncio.timeout(_STOP_SECONDS):
            for submission_id in unended:
                seen = await ray.job(submission_id)
                if seen is None or seen.node is None:
                    await cancel(ray, submission_id)
                await ray.stop(submission_id)


async def _follow(gateway: Gateway, target: Target, ray: RayClient, name: str) -> AsyncIterator[bytes | RayJob]:
    """Yield the output, and last Ray's record of the ended command."""
    log: DriverLog | None = None
    began = checked_at = time.monotonic()
    ended_at: float | None = None
    while True:
        if (seen := await ray.job(name)) is None:
            raise Conflict(f"cluster {target.attempt.cluster} no longer knows the command")
        now, output = time.monotonic(), b""
        ended_at = ended_at or (now if seen.ended else None)
        if log := log or (DriverLog(name, seen.node) if seen.node else None):
            with contextlib.suppress(LogMissing):
                output = await log.read(ray)
        elif now - began > _START_SECONDS:
            raise Unavailable(f"the command did not start within {format_duration(_START_SECONDS)}")
        yield output
        if seen.status == "STOPPED" or (not ended_at and now - checked_at > _CHECK_SECONDS):
            checked_at, found = now, await gateway.db.read(_attempt_in_place, target.job.seq)
            if found is None or found[0].id != target.attempt.id:
                raise Conflict(f"the command was stopped, since job {target.job.id} no longer has its cluster")
        if ended_at and not output and (log is None or log.phase != RUNNING or now - ended_at > _LAST_OUTPUT_SECONDS):
            if log and log.phase == RUNNING:  # Its writer does not run.
                with contextlib.suppress(LogMissing):
                    async for output in log.read_original(ray):
                        yield output
            yield seen
            return
        if not output:
            await asyncio.sleep(min(max(_POLL_SECONDS, (now - began) / 50), 1))


def _exit_code(target: Target, ended: RayJob) -> int:
    code = 0 if ended.status == "SUCCEEDED" else ended.record.get("driver_exit_code")
    if code is None:
        said = mask_text(ended.record.get("message") or "", target.hidden)
        raise Conflict(f"the command did not run to its end: {outcomes.gist(said)}")
    return int(code)
