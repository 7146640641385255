"""The steps of a job's life, each within one transaction, over its own row, its attempt's and its cluster's."""

import secrets
import time
from typing import Any

from raygate.domain.clusters import Cluster
from raygate.domain.jobs import UNTIL_BUILT, Attempt, Job, Outcome, after_attempt
from raygate.domain.logs import LogRecord, describe_log_problem, job_prefix
from raygate.domain.names import random_name
from raygate.domain.placement import Option
from raygate.domain.quantities import Resources
from raygate.domain.states import Cause, ClusterState, JobState
from raygate.services import metrics, tracing
from raygate.services.gateway import Gateway
from raygate.store import attempts, clusters, environments, jobs, logs, packages, signals, trash
from raygate.store.database import Tx


def submission_prefix(gateway: Gateway) -> str:
    return f"raygate-{gateway.id}-"


def package_holder(seq: int) -> str:
    return f"job:{seq}"


def admit(tx: Tx, gateway: Gateway, seq: int, option: Option) -> None:
    """Begin an attempt on a cluster of the option's shape, unless the job has left the queue meanwhile."""
    job = jobs.lock(tx, seq)
    if job is None or job.state is not JobState.QUEUED:
        return
    spec = option.cluster
    if cluster := clusters.lock_usable(tx, spec):
        name = cluster.name
        if cluster.idle_since is not None:
            clusters.change(tx, cluster, idle_since=None)
    else:
        name = f"rg-{spec.project[:30].rstrip('-')}-{random_name(8)}"
        clusters.add(tx, name, spec, gateway.vault.seal(secrets.token_hex(32)))
    number = job.attempts + 1
    _add_attempt(tx, gateway, job, name, spec.flavor, option.charge)
    logs.add(tx, LogRecord(job=seq, attempt=number))
    tx.after_commit(lambda: metrics.admitted(job))
    reason = f"admitted on flavor {spec.flavor}, to cluster {name}"
    jobs.change(tx, job, state=JobState.STARTING, attempts=number, cluster=name, reason=reason)


def built(tx: Tx, seq: int) -> None:
    """Let a job that has waited for its environment be admitted."""
    if job := _lock_building(tx, seq):
        reason = "without its uv.lock" if environments.lock_problem(tx, seq) else "its environment is ready"
        jobs.change(tx, job, not_before=0.0, reason=reason)
        tx.notify(signals.ADMISSION)


def fail_unadmitted(tx: Tx, gateway: Gateway, log: LogRecord, flavor: str, outcome: Outcome) -> None:
    """End a job whose environment cannot be built. Its one attempt holds the log, and has no cluster and no charge."""
    if job := _lock_building(tx, log.job):
        _add_attempt(tx, gateway, job, "", flavor, {})
        logs.add(tx, log)
        jobs.change(tx, job, attempts=log.attempt)
        finish(tx, attempts.of_job(tx, job.seq)[0], outcome)


def advance(tx: Tx, attempt: Attempt, job_changes: dict[str, Any], /, **changes: Any) -> tuple[Job, Attempt]:
    """Record an attempt's progress. Once it is told to end, its job's state and reason stay as they are."""
    job, attempt = _lock(tx, attempt)
    if attempt.ending:
        job_changes = {name: value for name, value in job_changes.items() if name not in ("state", "reason")}
        changes.pop("dispatched_at", None)
    return (
        jobs.change(tx, job, **job_changes) if job_changes else job,
        attempts.change(tx, attempt, **changes) if changes else attempt,
    )


def end_early(tx: Tx, seq: int, cause: Cause, reason: str) -> Job | None:
    """Tell a job's attempt to end. A user's stop overrides any other cause, and also ends a job that waits."""
    job = jobs.lock(tx, seq)
    if job is None or job.state.ended:
        return job
    attempt = attempts.live_of_job(tx, seq)
    if attempt is None:
        if cause is not Cause.STOPPED:
            return job
        tx.notify(signals.BUILD if job.not_before == UNTIL_BUILT else signals.ADMISSION)
        stopped = jobs.change(tx, job, state=JobState.STOPPED, cause=cause, reason=reason, ended_at=time.time())
        _report(tx, stopped, None)
        return stopped
    if attempt.ending is cause or (attempt.ending and cause is not Cause.STOPPED):
        return job
    attempts.change(tx, attempt, ending=cause, reason=reason)
    tx.notify(signals.DISPATCH)
    return jobs.change(tx, job, state=JobState.STOPPING, reason=reason)


def finish(tx: Tx, attempt: Attempt, outcome: Outcome) -> None:
    """The work is known to have ended, so its quota is free."""
    job, attempt = _lock(tx, attempt)
    now = time.time()
    ended = {"cause": outcome.cause, "reason": outcome.reason, "exit_code": outcome.exit_code}
    may_be_running = outcome.may_be_running or None
    attempt = attempts.change(tx, attempt, ended_at=now, sealed=None, may_be_running=may_be_running, **ended)
    logs.close(tx, job.seq, now, outcome.log_problem)
    if outcome.log_problem:
        jobs.add_event(tx, job, describe_log_problem(outcome.log_problem))
    _report(tx, jobs.change(tx, job, **after_attempt(job, attempt, outcome, now)), attempt)
    cluster = clusters.lock(tx, attempt.cluster)
    if cluster and not attempts.any_on_cluster(tx, cluster.name):
        clusters.change(tx, cluster, idle_since=now)
    tx.notify(signals.ADMISSION)


def release_cluster(tx: Tx, name: str, reason: str, cause: Cause | None = None) -> Cluster | None:
    """Begin to delete a cluster. Attempts on it end with `cause`; without one, it is released only if idle."""
    cluster = clusters.lock(tx, name)
    if cluster is None or cluster.state is ClusterState.DELETING or (cause is None and cluster.idle_since is None):
        return cluster
    return clusters.change(tx, cluster, state=ClusterState.DELETING, cause=cause, reason=reason)


def forget(tx: Tx, seq: int) -> None:
    """Remove an ended job, with its log."""
    jobs.remove(tx, seq)
    packages.release(tx, package_holder(seq))
    trash.add(tx, job_prefix(seq))


class AttemptOver(Exception):
    """Its end was recorded already, by a write whose answer was lost."""


def _add_attempt(tx: Tx, gateway: Gateway, job: Job, cluster: str, flavor: str, charge: Resources) -> None:
    number = job.attempts + 1
    attempts.add(
        tx,
        job=job.seq,
        number=number,
        cluster=cluster,
        # The random part keeps it apart from any that a restored backup has forgotten.
        submission_id=f"{submission_prefix(gateway)}{job.seq}-{number}-{random_name(4)}",
        queue=job.queue,
        user=job.user,
        priority=job.priority,
        flavor=flavor,
        charge=charge,
        admitted_at=time.time(),
    )


def _lock_building(tx: Tx, seq: int) -> Job | None:
    job = jobs.lock(tx, seq)
    return job if job and job.state is JobState.QUEUED and job.not_before == UNTIL_BUILT else None


def _report(tx: Tx, job: Job, attempt: Attempt | None) -> None:
    """An attempt has ended, or a job that had none under way."""
    tx.after_commit(lambda: metrics.ended(job, attempt))
    if tracing.is_on(job):
        history = attempts.of_job(tx, job.seq)
        tx.after_commit(lambda: tracing.export(job, history, attempt))


def _lock(tx: Tx, attempt: Attempt) -> tuple[Job, Attempt]:
    job = jobs.lock(tx, attempt.job)
    current = attempts.live_of_job(tx, attempt.job)
    if job is None or current is None or current.id != attempt.id:
        raise AttemptOver
    return job, current
