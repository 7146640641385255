"""The transactions of a cluster's reconciler."""

from typing import Any

from raygate.domain.capacity.clusters import Cluster
from raygate.domain.states import ClusterState
from raygate.store.capacity import clusters
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts, jobs


def change_unless_deleting(tx: Tx, name: str, changes: dict[str, Any]) -> Cluster | None:
    """Change a cluster's row unless the cluster is being deleted, and return the row."""
    cluster = clusters.lock(tx, name)
    return (
        clusters.change(tx, cluster, **changes) if cluster and cluster.state is not ClusterState.DELETING else cluster
    )


def misplace(tx: Tx, name: str, reason: str) -> Cluster | None:
    """Mark a cluster as out of every replica's reach, and return its row."""
    cluster = clusters.lock(tx, name)
    return cluster and clusters.change(tx, cluster, misplaced=True, reason=reason)


def remove_if_unused(tx: Tx, name: str) -> bool:
    """Remove a cluster's row unless an attempt is still on it. Return whether it was removed."""
    if attempts.any_on_cluster(tx, name):
        return False
    clusters.remove(tx, name)
    return True


def make_room(tx: Tx, wanting: Cluster) -> None:
    """Release the idle cluster that is likeliest to make room for `wanting`, unless one is already being deleted."""
    others = clusters.every(tx, wanting.spec.backend)
    idle = [other for other in others if other.idle_since is not None and other.location == wanting.location]
    if idle and not any(other.state is ClusterState.DELETING for other in idle):
        chosen = min(
            idle, key=lambda other: (other.spec.flavor != wanting.spec.flavor, other.spec.shared, other.idle_since)
        )
        clusters.release(tx, chosen.name, "a waiting job needs its room")


def tell_jobs(tx: Tx, name: str, notes: list[str]) -> None:
    """Add the notes to the events of each job that has a live attempt on the cluster."""
    for seq in sorted(attempts.told_to_end(tx, name)):
        for note in notes:
            jobs.add_note(tx, seq, note)


def report_trouble(tx: Tx, name: str, error: str) -> None:
    """Tell the last job on a cluster that deleting the cluster has failed."""
    if job := jobs.last_on_cluster(tx, name):
        jobs.add_note(tx, job.seq, f"cleaning up cluster {name} failed, and will be tried again: {error}")
