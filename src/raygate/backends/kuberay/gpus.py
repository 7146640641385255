"""Decides which flavors have GPUs, and which of a cluster's nodes get them. No I/O."""

import math

from raygate.domain.capacity.clusters import ClusterSpec, NodeGroup
from raygate.domain.config import Config
from raygate.domain.quantities import Resources


def flavor_has_gpus(config: Config, name: str) -> bool | None:
    """Return whether a flavor's nodes have GPUs, or None if the configuration does not say.

    Its `max_node` decides, or else the queues' quotas on it.
    """
    if node := config.flavors[name].max_node:
        return bool(node.gpu)
    quotas = [queue.quota[name].get("gpu") for queue in config.queues.values() if name in queue.quota]
    if any(quota and quota.nominal for quota in quotas):
        return True
    return False if all(quotas) else None


def heads_may_run_apart(config: Config, name: str) -> bool:
    """Return whether a flavor may have GPU nodes, so that a head without GPUs may be placed on other nodes."""
    flavor, has_gpus = config.flavors[name], flavor_has_gpus(config, name)
    return bool(flavor.node_labels or flavor.tolerations) if has_gpus is None else has_gpus


def in_whole_devices(cluster: ClusterSpec) -> ClusterSpec:
    """Return the cluster with each node's GPUs rounded up, since Kubernetes gives a pod no fraction of one."""

    def rounded(node: Resources) -> Resources:
        return _with_gpus(node, math.ceil(node.get("gpu", 0)))

    workers = [group.model_copy(update={"resources": rounded(group.resources)}) for group in cluster.workers]
    return cluster.model_copy(update={"head": rounded(cluster.head), "workers": workers})


def with_only(cluster: ClusterSpec, gpus: int) -> ClusterSpec | None:
    """Return a copy of a shared cluster with exactly `gpus` GPUs, on as few nodes as possible.

    Returns None if the cluster has GPUs but too few. If it has none at all, its head gets them.
    """
    groups = [group for group in cluster.workers if _each(group) * group.max_replicas >= gpus > 0]
    on_head = cluster.head.get("gpu", 0) >= gpus or "gpu" not in cluster.largest()
    if not on_head and not groups:
        return None
    chosen = None if on_head else min(groups, key=lambda group: (math.ceil(gpus / _each(group)), _each(group)))
    workers = [
        _holding(group, gpus)
        if group is chosen
        else group.model_copy(update={"resources": _with_gpus(group.resources, 0)})
        for group in cluster.workers
        if group is chosen or not (gpus and _each(group))
    ]
    head = _with_gpus(cluster.head, gpus if on_head else 0)
    return cluster.model_copy(update={"head": head, "workers": workers, "shared": not gpus})


def _holding(group: NodeGroup, gpus: int) -> NodeGroup:
    """Return the worker group resized to the fewest nodes that have `gpus` GPUs among them."""
    count = math.ceil(gpus / _each(group) / group.hosts) * group.hosts
    sized = dict.fromkeys(("replicas", "min_replicas", "max_replicas"), count)
    return group.model_copy(update=sized | {"resources": _with_gpus(group.resources, math.ceil(gpus / count))})


def _each(group: NodeGroup) -> float:
    return group.resources.get("gpu", 0)


def _with_gpus(node: Resources, count: int) -> Resources:
    return {name: amount for name, amount in (node | {"gpu": float(count)}).items() if amount}
