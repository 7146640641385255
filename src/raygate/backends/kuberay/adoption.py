"""Adapts a cluster to objects that an administrator has made: its namespace and its ResourceFlavor."""

from raygate.backends.kuberay.kueue import Kueue
from raygate.backends.kubernetes.api import Api
from raygate.backends.kubernetes.objects import NAMESPACE, Object, labels
from raygate.domain.capacity.clusters import ClusterSpec

MADE_BY_SETUP = {"app.kubernetes.io/managed-by": "raygate-kube-setup"}

_ENFORCED_LEVEL = "pod-security.kubernetes.io/enforce"


def made_by_setup(item: Object) -> bool:
    """Return whether `raygate kube setup` made this Kubernetes object."""
    return MADE_BY_SETUP.items() <= labels(item).items()


def placement_of(flavor: Object) -> tuple[dict[str, str], list[Object]]:
    """Return a ResourceFlavor's node labels, and the tolerations that a pod needs on its nodes."""
    spec = flavor.get("spec") or {}
    return spec.get("nodeLabels") or {}, [*spec.get("tolerations", ()), *spec.get("nodeTaints", ())]


async def adapted(api: Api, kueue: Kueue | None, spec: ClusterSpec) -> ClusterSpec:
    """Return a cluster's spec with its namespace's Pod Security level and its flavor's placement added.

    The placement is the node labels and tolerations of a ResourceFlavor that `raygate kube setup` did not make.
    """
    assert spec.namespace
    if spec.kubernetes.restricted is None and (namespace := await api.get(NAMESPACE, None, spec.namespace)):
        restricted = labels(namespace).get(_ENFORCED_LEVEL) == "restricted"
        spec = spec.model_copy(update={"kubernetes": spec.kubernetes.model_copy(update={"restricted": restricted})})
    flavor = await api.get(kueue.kind("ResourceFlavor"), None, spec.flavor) if kueue else None
    if not flavor or made_by_setup(flavor):
        return spec
    node_labels, tolerations = placement_of(flavor)
    added = [toleration for toleration in tolerations if toleration not in spec.tolerations]
    return spec.model_copy(
        update={"node_labels": node_labels | spec.node_labels, "tolerations": spec.tolerations + added}
    )
