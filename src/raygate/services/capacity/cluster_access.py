"""Finds a cluster's endpoints for a request. It works on any replica."""

from raygate.backends.base import ClusterStatus
from raygate.domain.access.callers import Caller
from raygate.domain.capacity.clusters import Cluster
from raygate.domain.errors import Conflict, Unavailable
from raygate.domain.states import ClusterState, Role
from raygate.rayclient.endpoint import Endpoint
from raygate.services.gateway import Gateway
from raygate.services.job_lookup import find
from raygate.store.capacity import clusters
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts


async def observe(gateway: Gateway, cluster: Cluster) -> ClusterStatus:
    """Ask a cluster's back end for its present status and endpoints."""
    backend = gateway.backends.get(cluster.spec.backend)
    return await backend.observe(cluster.name, cluster.spec, gateway.vault.open(cluster.sealed))


async def dashboard_of(gateway: Gateway, caller: Caller, job_id: str) -> Endpoint:
    """Return the endpoint of the Ray dashboard of a job's cluster, if the caller may open it.

    The dashboard shows all that runs on the cluster, so it is only for those who could take the cluster over anyway.
    """

    def read(tx: Tx) -> Cluster:
        job = find(tx, caller, job_id)
        caller.require(Role.MEMBER, "open a cluster's dashboard")
        cluster = clusters.get(tx, job.cluster) if job.cluster else None
        if cluster is None or cluster.state is ClusterState.DELETING:
            raise Conflict(f"job {job.id} is {job.state}, and has no cluster{' any more' if job.cluster else ' yet'}")
        if not gateway.backends.get(cluster.spec.backend).owns_clusters or cluster.spec.guest:
            caller.require(Role.OPERATOR, "open the dashboard of a cluster that holds other projects' work")
        if not cluster.spec.shared or cluster.spec.user:
            users = attempts.values_on_cluster(tx, cluster.name, "user")
            if users | {job.user} != {caller.user}:
                caller.require(Role.ADMIN, "open the dashboard of another user's cluster")
        return cluster

    cluster = await gateway.db.read(read)
    endpoint = (await observe(gateway, cluster)).endpoint if cluster.state is ClusterState.READY else None
    if endpoint is None:
        raise Unavailable(f"cluster {cluster.name} is not ready: {cluster.reason or 'it is starting'}")
    return endpoint
