"""How a job's `workers`, `min_workers` and `max_workers` size its first worker group."""

from raygate.domain.capacity.clusters import NodeGroup
from raygate.domain.errors import Invalid
from raygate.domain.jobs.specs import JobSpec


def resized(group: NodeGroup, spec: JobSpec, autoscaling: bool) -> NodeGroup:
    """Return the worker group resized to the job's worker counts.

    A bound that the job leaves out stays the group's, widened if the job's counts need that.
    """
    if spec.min_workers is None and spec.max_workers is None:
        most = spec.workers or 0
        start = fewest = min(group.min_replicas, most) if autoscaling else most
    else:
        given = [count for count in (spec.min_workers, spec.workers, spec.max_workers) if count is not None]
        fewest = min(group.min_replicas, *given) if spec.min_workers is None else spec.min_workers
        most = max(group.max_replicas, *given) if spec.max_workers is None else spec.max_workers
        start = fewest if spec.workers is None else spec.workers
    if any(count % group.hosts for count in (fewest, start, most)):
        raise Invalid(f"the workers of group {group.name} come in sets of {group.hosts}; ask for a multiple of that")
    return group.model_copy(update={"replicas": start, "min_replicas": fewest, "max_replicas": most})
