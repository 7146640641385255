"""Keeping a failed job's cluster for `exec`, and letting it go."""

import time

from raygate.domain.capacity.clusters import Cluster
from raygate.domain.config import Config
from raygate.domain.errors import Invalid
from raygate.domain.jobs.records import Attempt, Job
from raygate.domain.jobs.specs import JobSpec
from raygate.domain.quantities import format_duration
from raygate.domain.states import ClusterState, JobState
from raygate.store.capacity import clusters
from raygate.store.db import signals
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts, cluster_facts, events, jobs, kept_clusters, usage
from raygate.store.jobs.kept_clusters import KeptCluster


def check(config: Config, spec: JobSpec) -> None:
    most = config.limits.keep_on_failure
    if (spec.keep_on_failure or 0) > most:
        raise Invalid(
            f"keep_on_failure may be at most {format_duration(most)}, by the gateway's limits.keep_on_failure"
        )


def is_wanted(job: Job) -> bool:
    """Never for a guest, since nobody may `exec` there."""
    return bool(job.submitted.get("keep_on_failure")) and not job.is_guest


def leave_cluster(tx: Tx, job: Job, attempt: Attempt, sealed: str | None) -> None:
    """Call it in the transaction that ends an attempt, so that the quota of a hold is never free in between."""
    if (cluster := clusters.lock(tx, attempt.cluster)) is None:
        return
    cluster_facts.record(tx, job.seq, cluster)
    failed_there = job.state is JobState.FAILED and attempt.started_at and cluster.state is ClusterState.READY
    if failed_there and is_wanted(job) and (seconds := job.spec.keep_on_failure):
        kept_clusters.add(tx, kept := KeptCluster(job.seq, attempt.number, time.time() + seconds, sealed))
        # Admission reads from these two when the quota will be free.
        attempts.change(tx, attempt, ending=None, time_limit=kept.until - (attempt.started_at or 0))
        events.append(tx, job, "note", f"its cluster is kept for {format_duration(seconds)}, and stays charged")
    _mark_if_idle(tx, cluster, attempt.ended_at)


def end(tx: Tx, seq: int, reason: str) -> bool:
    """Free the job's quota and its cluster. Returns False if it had no hold."""
    job = jobs.lock(tx, seq)
    if job is None or not kept_clusters.remove(tx, seq):
        return False
    attempt, now = attempts.of_job(tx, seq)[-1], time.time()
    usage.record_kept_cluster(tx, job, attempt, now)
    events.append(tx, job, "note", f"its cluster is no longer kept: {reason}")
    if cluster := clusters.lock(tx, attempt.cluster):
        _mark_if_idle(tx, cluster, now)
    tx.notify(signals.ADMISSION)
    return True


def end_all_of(tx: Tx, job: Job, reason: str) -> bool:
    """End the job's hold, or those of a group's members. Returns False if there was none."""
    ended = [end(tx, seq, reason) for seq in (kept_clusters.of_members(tx, job.seq) if job.kind else [job.seq])]
    return any(ended)


def end_those_due(tx: Tx) -> None:
    for seq, timed_out in sorted(kept_clusters.due(tx, time.time()).items()):
        end(tx, seq, "the time is up" if timed_out else "it has gone")


def _mark_if_idle(tx: Tx, cluster: Cluster, now: float | None) -> None:
    """Start a locked cluster's idle time, unless an attempt or a hold is still on it."""
    if not attempts.any_on_cluster(tx, cluster.name) and not kept_clusters.any_on_cluster(tx, cluster.name):
        clusters.change(tx, cluster, idle_since=now)
