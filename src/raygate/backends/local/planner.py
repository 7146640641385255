"""Plans a local cluster, which is one node with the resources of the head and all workers."""

import hashlib
import json
import math
from dataclasses import replace

from raygate.backends.local.confinement.places import configured_files
from raygate.domain.capacity.clusters import ClusterSpec, NodeGroup
from raygate.domain.capacity.node_planning import NodePlanner, require
from raygate.domain.capacity.planning import Option, PlanningRequest
from raygate.domain.config import storage_folders
from raygate.domain.quantities import Resources


class LocalPlanner(NodePlanner):
    def __init__(self, request: PlanningRequest, opened: list[list[str]] | None) -> None:
        """Create the planner. `opened` is the readable and the writable paths, or None if clusters are not confined."""
        super().__init__(request)
        self._opened = opened

    def option(self) -> Option:
        """Return the job's cluster and its charge.

        Above one GPU the charge is rounded up, since only a smaller booking shares its device.
        """
        option = super().option()
        gpus = option.charge.get("gpu", 0)
        return replace(option, charge=option.charge | {"gpu": float(math.ceil(gpus))}) if gpus > 1 else option

    def cluster(self) -> ClusterSpec:
        request = self.request
        local = {"run_as": request.config.projects[request.owner].run_as, "confinement": self._confinement()}
        cluster = super().cluster().model_copy(update=local)
        return self._with_booked_gpus(cluster) if request.shared else self._with_booked_memory(cluster)

    def shared_head(self, workers: list[NodeGroup]) -> Resources:
        return self.smallest_node if workers else _without_gpus(self.request.backend.capacity())

    def check_fit(self, cluster: ClusterSpec) -> None:
        """Raise Invalid if the cluster or the job needs more than this machine has."""
        whole, machine = cluster.largest(), self.request.backend.capacity()
        require({name: whole[name] for name in ("gpu", "memory") if name in whole}, machine, "the machine has")
        if not self.request.shared and len(cluster.node_sizes()) == 1:
            require({"cpu": self.request.spec.request()["cpu"]}, machine, "the machine has")
        node = {"memory": machine["memory"]} | whole
        self.check_fits_nodes([node], node)

    def _with_booked_memory(self, cluster: ClusterSpec) -> ClusterSpec:
        """Give the head the job's memory if no node names any. It would otherwise get all the machine's, uncharged."""
        booked = self.request.spec.request().get("memory")
        if not booked or self.head_asked.memory or any("memory" in node for node in cluster.node_sizes()[1:]):
            return cluster
        return cluster.model_copy(update={"head": cluster.head | {"memory": booked}})

    def _confinement(self) -> str | None:
        """Return a digest of the paths that a confined cluster may reach, or None for an unconfined cluster.

        When those paths change, so does the digest, and later jobs get a new cluster.
        """
        if self._opened is None or self.request.submitter.is_trusted:
            return None
        config = self.request.config
        settings = [self._opened, storage_folders(config.projects), list(map(str, configured_files(config)))]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]

    def _with_booked_gpus(self, cluster: ClusterSpec) -> ClusterSpec:
        """Return the shared cluster without GPUs or, for a job that books some, a dedicated copy with just those."""
        booked, profile = self.request.spec.request().get("gpu"), self.request.profile
        if booked and any(node.gpu is not None for node in (profile.head, *profile.workers)):
            require({"gpu": booked}, cluster.largest(), f"a cluster of profile {self.request.profile_name} has")
        workers = [group.model_copy(update={"resources": _without_gpus(group.resources)}) for group in cluster.workers]
        head = _without_gpus(cluster.head) | ({"gpu": booked} if booked else {})
        return cluster.model_copy(update={"head": head, "workers": workers, "shared": not booked})


def _without_gpus(resources: Resources) -> Resources:
    return {name: amount for name, amount in resources.items() if name != "gpu"}
