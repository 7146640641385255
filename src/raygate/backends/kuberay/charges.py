"""Computes the resources that a RayCluster's pods take from their nodes. No I/O."""

from typing import Any

from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.errors import Invalid
from raygate.domain.quantities import Resources, parse_quantity, total

AUTOSCALER = {"cpu": 0.5, "memory": 512.0 * 2**20}
"""What KubeRay requests for the autoscaler's container, which it adds to the head."""


def taken_by(cluster: ClusterSpec, gpu_resource: str) -> Resources:
    """Return the resources of a cluster at its largest, with its autoscaler and what the pod template adds."""
    pod = cluster.kubernetes.pod_template.get("spec") or {}
    sidecars = [each for each in pod.get("initContainers") or () if each.get("restartPolicy") == "Always"]
    ray: Resources = {}
    others = []
    for container in [*(pod.get("containers") or ()), *sidecars]:
        amounts = _amounts(cluster, container.get("resources") or {}, gpu_resource)
        if container.get("name") == "ray":
            ray = amounts
        else:
            others.append(amounts)

    def whole(node: Resources) -> Resources:
        grown = {name: amount for name, amount in ray.items() if amount > node.get(name, 0)}
        return total([node | grown, *others])

    workers = [group.model_copy(update={"resources": whole(group.resources)}) for group in cluster.workers]
    pods = cluster.model_copy(update={"head": whole(cluster.head), "workers": workers})
    return total([pods.largest(), AUTOSCALER if cluster.autoscaling else {}])


def template_amount(cluster: ClusterSpec, text: object) -> float:
    """Parse a quantity from the profile's pod template. Raises Invalid, naming the profile, if it is malformed."""
    try:
        return parse_quantity(text)
    except ValueError as error:
        raise Invalid(f"profiles.{cluster.profile}.kubernetes.pod_template: {error}") from None


def _amounts(cluster: ClusterSpec, resources: dict[str, Any], gpu_resource: str) -> Resources:
    """Return a container's requests, and its limits where it has none, as Kubernetes does."""
    asked = (resources.get("limits") or {}) | (resources.get("requests") or {})
    return {
        "gpu" if name == gpu_resource else name: amount
        for name, text in asked.items()
        if (name in ("cpu", "memory") or "/" in name) and (amount := template_amount(cluster, text or 0))
    }
