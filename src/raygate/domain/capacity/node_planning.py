"""Sizing a cluster's head and workers from the profile and the job, for back ends that build their clusters."""

from typing import ClassVar

from raygate.domain.capacity.clusters import ClusterSpec, NodeGroup
from raygate.domain.capacity.planning import Planner
from raygate.domain.capacity.worker_counts import resized
from raygate.domain.errors import Invalid
from raygate.domain.jobs.specs import WorkerGroup
from raygate.domain.quantities import Resources, format_amount, format_resources, lacking


class NodePlanner(Planner):
    smallest_node: ClassVar[Resources] = {"cpu": 1.0}
    """What a node has of each resource that neither the profile nor the job sets."""

    def cluster(self) -> ClusterSpec:
        request, asked, profile = self.request, self.request.spec.cluster, self.request.profile
        own_choice = request.chooses_nodes and asked.autoscaling is not None
        autoscaling = bool(asked.autoscaling if own_choice else profile.autoscaling)
        autoscaling |= request.gives_worker_range
        workers = self._workers(autoscaling)
        nodes = {"head": self._head(workers), "workers": workers, "autoscaling": autoscaling}
        return super().cluster().model_copy(update=nodes)

    def shared_head(self, workers: list[NodeGroup]) -> Resources:
        """The head of a shared cluster, before the profile's own amounts are laid over it."""
        return self.smallest_node

    def check_node(self, node: Resources) -> None:
        """Raises Invalid if a job may not ask for a node with these resources."""
        cap = self.request.profile.max_node
        caps = cap.amounts() | ({"gpu": 0.0} if cap.gpu == 0 else {})
        require({name: node[name] for name in node if name in caps}, caps, "the profile allows a node")

    def check_fit(self, cluster: ClusterSpec) -> None:
        self.check_fits_nodes(cluster.node_sizes(), cluster.largest())

    def check_fits_nodes(self, nodes: list[Resources], whole: Resources) -> None:
        """Raises Invalid unless the job's driver fits on one of `nodes`, and all that it books fits in `whole`."""
        driver = self.request.spec.driver.amounts()
        if all(lacking(driver, node) for node in nodes):
            closest = min(nodes, key=lambda node: len(lacking(driver, node)))
            require(driver, closest, "the largest node has")
        require(self.request.spec.amounts(), whole, f"a cluster of profile {self.request.profile_name} has")

    def _workers(self, autoscaling: bool) -> list[NodeGroup]:
        spec = self.request.spec
        groups = self.request.profile.workers if spec.cluster.workers is None else spec.cluster.workers
        workers = [self._group(group, autoscaling) for group in groups]
        if self.request.counts_workers:
            first = workers[0] if workers else self._group(WorkerGroup(), autoscaling)
            workers[:1] = [resized(first, spec, autoscaling)]
        if len({group.name for group in workers}) < len(workers):
            raise Invalid("two worker groups have the same name")
        if self.request.chooses_nodes:
            self._check_caps(workers)
        return workers

    def _group(self, group: WorkerGroup, autoscaling: bool) -> NodeGroup:
        return NodeGroup(
            name=group.name,
            hosts=group.hosts,
            resources=self.smallest_node | group.amounts(),
            replicas=group.replicas,
            min_replicas=group.fewest if autoscaling else group.replicas,
            max_replicas=group.most if autoscaling else group.replicas,
        )

    def _head(self, workers: list[NodeGroup]) -> Resources:
        """A dedicated head grows to hold the job, or only its driver if there are workers and none can hold that."""
        spec = self.request.spec
        given = (spec.cluster.head or self.request.profile.head).amounts()
        if self.request.shared:
            return self.shared_head(workers) | given
        need = spec.driver.amounts() if workers else spec.request()
        if any(not lacking(need, group.resources) for group in workers):
            return self.smallest_node | given
        grown = {name: amount for name, amount in need.items() if amount > self.smallest_node.get(name, 0)}
        self.check_node({name: grown[name] for name in grown.keys() - given.keys()})
        return self.smallest_node | grown | given

    def _check_caps(self, workers: list[NodeGroup]) -> None:
        asked, most = self.request.spec.cluster, self.request.profile.max_workers
        count = sum(group.max_replicas for group in workers)
        if count > most:
            raise Invalid(f"it asks for {count} workers and the profile allows {most}")
        for node in (asked.head, *(asked.workers or ())):
            if node:
                self.check_node(node.amounts())


def require(wanted: Resources, offered: Resources, offerer: str) -> None:
    """Raises Invalid if `offered` lacks any of `wanted`. `offerer` leads into the amounts, as in "the machine has"."""
    if short := lacking(wanted, offered):
        has = ", ".join(format_amount(name, offered.get(name, 0)) for name in short)
        raise Invalid(f"it needs {format_resources({name: wanted[name] for name in short})} and {offerer} {has}")
