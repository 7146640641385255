"""Planning a RayCluster: its pods' sizes, its image, and its place in Kubernetes and Kueue."""

import re

from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.capacity.node_planning import NodePlanner
from raygate.domain.capacity.planning import ClusterRequest
from raygate.domain.errors import Invalid
from raygate.domain.quantities import Resources


class KubeRayPlanner(NodePlanner):
    runs_images = True
    smallest_node = {"cpu": 1.0, "memory": 4.0 * 2**30}

    def __init__(self, request: ClusterRequest, gpu_resource: str) -> None:
        super().__init__(request)
        self._gpu_resource = gpu_resource

    def cluster(self) -> ClusterSpec:
        request, cluster = self.request, super().cluster()
        flavor = request.config.flavors[request.flavor]
        platform = {
            "image": self._image(),
            "namespace": request.config.projects[request.owner].namespace,
            "queue": request.queue,
            "priority_class": None if request.shared else self._priority_class(),
            "node_labels": flavor.node_labels,
            "tolerations": flavor.tolerations,
            "kubernetes": request.profile.kubernetes,
        }
        return cluster.model_copy(update=platform)

    def check_node(self, node: Resources) -> None:
        """Also refuses an extended resource that the profile does not name, since each is a device."""
        profile = self.request.profile
        offered = {name for known in (profile.head, profile.max_node, *profile.workers) for name in known.resources}
        for name in node:
            if name == self._gpu_resource:
                raise Invalid(f"ask for {name} as gpu")
            if "/" in name and name not in offered:
                raise Invalid(f"profile {self.request.profile_name} does not offer the extended resource {name!r}")
            if not re.fullmatch(r"[\w.:/-]+", name, re.ASCII):  # It reaches a shell line in the pod.
                raise Invalid(f"the resource {name!r} may have only letters, digits and _ . : / - in its name")
        super().check_node(node)

    def _image(self) -> str:
        spec, profile = self.request.spec, self.request.profile
        default = profile.image or next(iter(profile.images.values()), None)
        if image := spec.image or profile.images.get(spec.python or "") or default:
            return image
        raise Invalid(f"profile {self.request.profile_name} names no image")

    def _priority_class(self) -> str | None:
        """The nearest class at or below the job's priority, or else the lowest. To Kueue, None is a priority of 0."""
        classes = {0: None} | {value: name for name, value in self.request.config.priority_classes.items()}
        return classes[max((value for value in classes if value <= self.request.priority), default=min(classes))]
